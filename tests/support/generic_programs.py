"""Compare random small programs on generic kernels with the same programs, specialised.

    PYTHONPATH=tests python -m support.generic_programs [--count 1000] [--seed 0]

Their sums and products round, unlike those of `support.random_programs`, so only the same FMAs and the same order of
each sum give the same bits. The generic program runs with a forbidden page beside each of its buffers.
"""

import argparse
import ctypes
import random
import sys

import numpy as np
from support.fences import Fences
from support.leeway import differs
from support.pipeline import compilation_of
from support.random_programs import Program, Scope
from support.random_values import Value
from support.wild import with_wild_indices

import hlow
from hlow.backends.cpu.backend import BACKEND
from hlow.backends.cpu.runtime import steps
from hlow.backends.cpu.runtime.abi import Slot
from hlow.ir import Computation, Module, Op, Shape, build, make
from hlow.llvm.runtime_functions import address_in
from hlow.llvm.structs import Words

_FUNCTIONS = [op for op in Op if op.elementwise and not op.row.exact and op is not Op.FMA]
_MAKERS = """binary binary binary unary divide convert select compare clamp bitcast iota reshape transpose broadcast
reverse slice pad concatenate dynamic_slice dynamic_update_slice gather scatter reduce argmax function multiply_add"""


class _SmallScope(Scope):
    def dtype(self):
        return super().dtype().real

    def size(self, room=0):
        return super().size(min(room or 3000, 3000))

    def within(self, x, bound):
        return x

    def fresh(self, dtype, dims, bound=None):
        """With subnormals, and with a constant that the simplifier has rules for."""
        if dtype.is_float and self.chance(8):
            return Value(build.full(Shape(dtype, dims), self.random.choice([1, 2, 0.5, -0.0, 0, 3])))
        value = super().fresh(dtype, dims, bound)
        if dtype.is_float and value.node.op is Op.PARAMETER and value.node.shape.size and self.chance(3):
            self.arguments[-1].flat[0] = dtype.finfo.smallest_subnormal
        return Value(value.node)

    def op_function(self, x):
        if x.node.dtype.is_float:
            op = self.random.choice(_FUNCTIONS)
            others = [self.like(x.node.dtype, x.node.dims).node for _ in range(op.row.arity - 1)]
            return Value(make(op, x.node, *others))

    def op_multiply_add(self, x):
        if x.node.dtype.is_float:
            y, z = (self.like(x.node.dtype, x.node.dims).node for _ in range(2))
            return Value(self.random.choice([x.node * y + z, z - x.node * y, x.node / 2 + z]))


def small_program(seed):
    choices = random.Random(seed)
    scope = _SmallScope(choices, portable=False, large=seed % 3 == 0, depth=0)
    scope.pool.append(scope.fresh(scope.dtype(), scope.dims()))
    for name in choices.choices(_MAKERS.split(), k=choices.randint(1, 5)):
        scope.add(getattr(scope, f"op_{name}")(scope.recent()))
    results = [x.node for x in scope.pool[:-1] if choices.randrange(4) == 0] + [scope.pool[-1].node]
    entry = compilation_of(Computation("main", scope.parameters, build.tuple_of(results))).normal_form
    return Program(Module("small", with_wild_indices(entry, choices) if seed % 8 == 0 else entry), scope.arguments)


def run_fenced(image, arguments, fences):
    program = image.program
    run, *kernels = steps.load(program.generic_kernels)
    arrays = [[fences.copy(x) for x in each] for each in (program.constants, arguments)]
    outputs, scratch = [fences.bytes(shape.nbytes) for shape in image.outputs], fences.bytes(program.scratch_bytes)
    constants, inputs, results = (Words(map(address_in, each)) for each in (*arrays, outputs))
    imports = Words(kernels)
    context = Words({Slot.CONSTANTS: constants.address, Slot.IMPORTS: imports.address}.get(slot, 0) for slot in Slot)
    call = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 4)(run)
    assert call(context.address, inputs.address, results.address, address_in(scratch)) == 0 and fences.are_intact()
    return [np.ndarray(shape.dims, shape.dtype.numpy, x) for x, shape in zip(outputs, image.outputs)]


def check_generic(module, arguments):
    """Whether it is generic. If so, it gives the bits of the specialised program, but for those of a NaN."""
    image = BACKEND.generic_image(compilation_of(module), is_hot=False)
    if image is None:
        return False
    wanted = hlow.compile(module, "cpu", cache=False)(*arguments)
    for fences in Fences(at_end=True, poison=0xFF), Fences(at_end=False, poison=0x7B):
        for got, want in zip(run_fenced(image, arguments, fences), wanted, strict=True):
            wrong = differs(got, want)
            assert not wrong.any(), f"{got[wrong][:4]}, not {want[wrong][:4]}, from\n{module}"
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="the first program's; each next one has the next")
    args = parser.parse_args()
    generic = failures = 0
    for seed in range(args.seed, args.seed + args.count):
        try:
            generic += check_generic(*small_program(seed))
        except AssertionError as error:
            failures += 1
            print(f"seed {seed}: {error}", flush=True)
    print(f"{generic} of {args.count} were generic and agreed; {failures} failed")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
