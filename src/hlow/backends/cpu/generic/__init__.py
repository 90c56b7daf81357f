"""Small programs with no code of their own: each is a list of steps over generic kernels, which take sizes as data.

The passes that settle a result's bits are those of `pipeline.py`, and each kernel's op is written by the same emitter.
So a generic program gives the bits of the specialised one, which takes its place once its calls have lost enough time.
"""

from __future__ import annotations

import math

from hlow.backends.compilation import Compilation
from hlow.backends.cpu import tuning
from hlow.backends.cpu.generic.planner import has_steps, plan
from hlow.backends.cpu.generic.steps import Steps
from hlow.backends.cpu.generic.views import STRIDED
from hlow.backends.cpu.runtime.abi import CpuProgram
from hlow.ir import Computation, Op, Shape
from hlow.ir.rewrite import Rules
from hlow.llvm.target import Target
from hlow.passes.expanders import expand
from hlow.passes.fma_contraction import contract_to_fma
from hlow.passes.runner import Pass
from hlow.passes.simplify import simplify

_PASSES = [
    Pass("expand", lambda x: expand(x, Rules())),
    Pass("simplify", lambda x: x if _is_lone_op(x) else simplify(x)),
    Pass("fma-contraction", contract_to_fma),
]
_FREE = STRIDED | {Op.PARAMETER, Op.CONSTANT, Op.RESHAPE}
_REWRITTEN = frozenset({Op.SCATTER, Op.GET_TUPLE_ELEMENT, Op.POWER})  # those passes may leave only what has steps


def generic_program(compilation: Compilation, target: Target, *, is_hot: bool) -> CpuProgram | None:
    """None if it should be specialised at once. If it `is_hot`, it is to be called often, and may lose very little."""
    options = compilation.options
    # With subnormals flushed, it shows whether LLVM folded an op on constants.
    if options.cpu or options.dump or options.flush_subnormals or compilation.donated:
        return None
    ops = _ops_if_small(compilation.normal_form)
    if ops is None or (is_hot and ops * tuning.GENERIC_ROW_COST > tuning.GENERIC_HOT_LOSS):
        return None
    entry = compilation.run([*compilation.first_passes, *_PASSES])
    if not all(map(has_steps, entry.nodes)):
        return None
    steps = plan(entry, target)
    constants, scratch_bytes = steps.finish(len(entry.parameters), len(entry.results))
    loss = max(steps.cost - _specialised_cost(entry, steps, target), steps.cost * tuning.GENERIC_LEAST_LOSS, 1)
    calls = int(_allowance(ops) / loss)
    if not calls or scratch_bytes > tuning.GENERIC_MOST_SCRATCH_BYTES or (is_hot and loss > tuning.GENERIC_HOT_LOSS):
        return None
    return CpuProgram(
        text="",
        constants=constants,
        imports=(),
        requests=(),
        scratch_bytes=scratch_bytes,
        local_bytes=0,
        is_parallel=False,
        is_brief=steps.cost <= tuning.BRIEF_PROGRAM_COST,
        cost=steps.cost,
        has_loops=False,
        generic_kernels=tuple(steps.kernels),
        generic_calls=calls,
        generic_loss=int(loss),
    )


def _ops_if_small(entry: Computation) -> int | None:
    """How many ops compute. This spares most other programs the passes, which they would have to run again."""
    if len(entry.nodes) > tuning.GENERIC_MOST_NODES:
        return None
    ops = elements = constant_bytes = 0
    for node in entry.nodes:
        if not (node.op in _REWRITTEN or has_steps(node) or _is_arg_reduction(node.op, len(node.operands))):
            return None
        if isinstance(shape := node.type, Shape):
            if shape.dtype.is_complex:
                return None
            if node.op is Op.CONSTANT:
                constant_bytes += shape.nbytes
            elif node.op.row.cost:
                ops, elements = ops + 1, elements + shape.size
    is_small = elements * tuning.GENERIC_LEAST_ELEMENT_COST < _allowance(ops)
    return ops if is_small and constant_bytes <= tuning.GENERIC_MOST_CONSTANT_BYTES else None


def _is_lone_op(entry: Computation) -> bool:
    """Whether it is views and at most one elementwise op. No rewrite can then bring about an FMA, or save much."""
    others = [x for x in entry.nodes if x.op is not Op.TUPLE and (x.op not in _FREE or not x.shape.size)]
    return len(others) < 2 and all(x.op.elementwise and x.shape.size for x in others)


def _is_arg_reduction(op: Op, operands: int) -> bool:
    """The simplifier makes an argmax two plain reductions."""
    return op is Op.REDUCE and operands == 4


def _allowance(ops: int) -> float:
    """What a program's calls may lose, before it is specialised."""
    return tuning.GENERIC_LOST_SHARE * (tuning.COMPILE_COST + ops * tuning.COMPILE_COST_PER_OP)


def _specialised_cost(entry: Computation, steps: Steps, target: Target) -> float:
    """If it were one kernel, which threads share."""
    largest = max([x.shape.size for x in entry.results], default=0)
    moved = sum([min(x.shape.size, largest) * x.dtype.itemsize for x in (*entry.parameters, *entry.results)])
    cost = steps.arithmetic + moved / target.vector_bytes
    return cost / max(1, min(target.cores, math.floor(cost / tuning.TASK_COST)))
