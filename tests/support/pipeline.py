"""Text in, text out: running passes, planning and the CPU on small programs."""

import numpy as np
from support.leeway import REORDERING_SUMS, differs

import hlow
from hlow.backends.compilation import Compilation
from hlow.backends.cpu import pipeline
from hlow.buffers.thunks import Launch, walk
from hlow.interpreter.evaluator import prepare
from hlow.ir import Computation, Module, Op
from hlow.ir.trees import flatten
from hlow.ir.verifier import verify
from hlow.llvm.processors import host_target
from hlow.options import Options
from hlow.passes.normalise import normalise
from hlow.runtime.host import Host

REDUCERS = """
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] add(a, b) }
max { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] maximum(a, b) }
min { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] minimum(a, b) }
set { a = f32[] parameter(0)  ROOT b = f32[] parameter(1) }
"""


def module_of(program):
    """A module from instructions alone, from computations that end in an ENTRY, or as it is."""
    if isinstance(program, Module):
        return program
    return hlow.parse(f"HloModule test\n{REDUCERS}" + (program if "ENTRY" in program else f"ENTRY main {{{program}}}"))


def normalised(program):
    return normalise(module_of(program).entry)


def whole_numbers(shapes, seed=0):
    """Arguments whose sums are exact in any order."""
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.integers(-4, 5, shape.dims)).astype(shape.dtype.numpy) for shape in shapes]


def _awkward_values(dtype, ops):
    """A type's edge cases; but none that a sum may round otherwise, or that a loop could take for ever to reach."""
    values, is_tame = [0, 1, -1, 2, 5], not ops.isdisjoint(REORDERING_SUMS | {Op.FMA, Op.LOOP})
    if dtype.real.is_float:
        info = dtype.real.finfo
        values += [-0.0, np.nan, -np.nan, np.inf, -np.inf]
        values += [] if is_tame else [0.1, -7.3, float(info.max), float(info.smallest_subnormal)]
    elif dtype.is_integer and Op.LOOP not in ops:
        return np.concatenate([np.array(values).astype(dtype.numpy), np.array([dtype.min, dtype.max], dtype.numpy)])
    return np.array(values).astype(dtype.real.numpy)


def _trials(new, old):
    """Whole numbers, then edge cases: enough that any two of them meet, even in scalars."""
    shapes, rng = old.parameter_shapes, np.random.default_rng(0)
    ops = {node.op for x in (new, old) for each in x.call_graph() for node in each.nodes}
    yield whole_numbers(shapes)
    choices = [_awkward_values(shape.dtype, ops) for shape in shapes]
    for trial in range(max(6, 1500 // max([1, *(shape.size for shape in shapes)]))):
        arguments = []
        for shape, values in zip(shapes, choices):
            few = values if trial % 2 else rng.choice(values, 2)  # or every long sum would be NaN
            parts = rng.choice(few, (*shape.dims, 1 + shape.dtype.is_complex))
            arguments.append(parts.view(shape.dtype.numpy).reshape(shape.dims))
        yield arguments


@np.errstate(all="ignore")
def check_same_results(new, old):
    """On the interpreter they give the same bits, but for a NaN's sign and payload."""
    run_new, run_old = (prepare(each, Host()) for each in (new, old))
    for arguments in _trials(new, old):
        for got, wanted in zip(flatten(run_new(*arguments)), flatten(run_old(*arguments)), strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            assert not differs(got, wanted).any(), f"the results differ: {got!r}, not {wanted!r}, for {arguments}"


def check_pass(run_pass, before, after=None):
    """The pass turns `before` into `after` (or leaves it alone), up to names, and keeps its results."""
    old = normalised(before)
    new = run_pass(old)
    verify(new)
    wanted = normalised(after or before)
    assert new == run_pass(wanted) and len(new.nodes) <= len(wanted.nodes), str(Module("got", new))
    assert [x.op for x in run_pass(wanted).nodes] == [x.op for x in wanted.nodes], str(Module("got", new))
    check_same_results(new, old)


def compilation_of(program, donated=(), device="cpu", **options):
    module = Module(program.name, program) if isinstance(program, Computation) else module_of(program)
    return Compilation(module, Options.resolve(**options), Host(device), donated)


def fused(program, **options):
    compilation = compilation_of(program, **options)
    return compilation.run(pipeline.passes(compilation, host_target()))


def cpu_code(program, donated=(), target=None, **options):
    return pipeline.generate(compilation_of(program, donated, **options), target or host_target())


def fusions(computation):
    return [node for node in computation.nodes if node.op is Op.FUSION]


def plan_of(program, donated=()):
    return cpu_code(program, donated).plan


def thunks_of(plan, kind=Launch):
    return [thunk for thunk in walk(plan.thunks) if isinstance(thunk, kind)]


def check_on_cpu(program, arguments=None, **options):
    """The CPU gives exactly the interpreter's results."""
    module = module_of(program)
    if arguments is None:
        arguments = whole_numbers([leaf for shape in module.entry.parameter_shapes for leaf in shape.leaves()])
    wanted = hlow.compile(module, device="interpreter")(*arguments)
    for got, want in zip(hlow.compile(module, device="cpu", **options)(*arguments), wanted, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
