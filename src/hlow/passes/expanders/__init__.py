"""The expanders: rules that replace hard ops by easy ones, which back ends have kernels for. In XLA: OpExpanderPass.

A rule imports its decomposition, so that a program waits for only those that it needs.
"""

from __future__ import annotations

from hlow.analysis.reducers import sole_op
from hlow.ir import Computation, DType, Node, Op, build, make
from hlow.ir.rewrite import Rules, rewrite
from hlow.passes.expanders import dots
from hlow.passes.simplify.movement import take_element

_RARE = (
    *(Op.BATCH_NORM_GRAD, Op.BATCH_NORM_INFERENCE, Op.BATCH_NORM_TRAINING, Op.MAP, Op.SCAN),
    *(Op.RNG, Op.RNG_BIT_GENERATOR, Op.STOCHASTIC_CONVERT),
    *(Op.ALL_GATHER, Op.ALL_REDUCE, Op.ALL_TO_ALL, Op.COLLECTIVE_BROADCAST, Op.COLLECTIVE_PERMUTE, Op.REDUCE_SCATTER),
)
_RULES = Rules()
_RULES.on(Op.DOT, Op.RAGGED_DOT, Op.CONVOLUTION)(dots.with_one_operand_type)
_RULES.on(Op.GET_TUPLE_ELEMENT)(take_element)
_SOLVERS = Rules()  # for those that the back end leaves


def expand(computation: Computation, of_back_end: Rules) -> Computation:
    """Replace each hard op by its decomposition, in callees too. Complex arithmetic is left to `split_complex`.

    Before:
        y = f32[8] clamp(low, x, high)
    After:
        m = f32[8] maximum(x, low)
        y = f32[8] minimum(m, high)
    """
    rules = Rules(_RULES, of_back_end, _SOLVERS)

    def is_easy(each: Computation) -> bool:
        nodes = [node for part in each.call_graph() for node in part.nodes if node.op in rules.by_op]
        return not any(map(rules.first_replacement, nodes))

    return rewrite(computation, rules, skips=is_easy)


@_RULES.on(*_RARE)
def rare_op(node: Node) -> Node | None:
    from hlow.passes.expanders.rare import DECOMPOSITIONS

    return DECOMPOSITIONS[node.op](node)


@_SOLVERS.on(Op.CHOLESKY, Op.TRIANGULAR_SOLVE)
def solver(node: Node) -> Node:
    from hlow.passes.expanders.solvers import cholesky, triangular_solve

    return cholesky(node) if node.op is Op.CHOLESKY else triangular_solve(node)


@_RULES.on(Op.CLAMP)
def clamp(node: Node) -> Node:
    low, x, high = node.operands
    return x.apply(Op.MAXIMUM, low).apply(Op.MINIMUM, high)


@_RULES.on(Op.ACOS, Op.ACOSH, Op.ASIN, Op.ASINH, Op.ATANH, Op.COSH, Op.SINH)
def real_function(node: Node) -> Node | None:
    from hlow.decompositions import elementary

    return None if node.dtype.is_complex else elementary.FUNCTIONS[node.op](*node.operands)


@_RULES.on(Op.BITCAST_CONVERT)
def bitcast_convert(node: Node) -> Node | None:
    (x,) = node.operands
    if x.dtype.bits == node.dtype.bits and not (x.dtype.is_complex or node.dtype.is_complex):
        return None
    from hlow.decompositions import casts

    return casts.bitcast(x, node.shape)


@_RULES.on(Op.REDUCE, Op.REDUCE_WINDOW, Op.CUMULATIVE)
def sum_of_tiny_floats(node: Node) -> Node | None:
    """Sum in f32. The back ends widen a sum for themselves only if its type has an identity to start from."""
    dtype = node.operands[0].dtype
    has_identity = not dtype.is_narrow_float or build.identity_of(Op.ADD, dtype) is not None
    if has_identity or sole_op(node.attrs["to_apply"]) is not Op.ADD:
        return None
    operands = [build.convert(x, dtype.accumulator) for x in node.operands]
    attrs = {**node.attrs, "to_apply": build.combiner(Op.ADD, dtype.accumulator)}
    return build.convert(make(node.op, *operands, **attrs), dtype)


@_RULES.on(Op.CONVOLUTION)
def convolution_with_no_zero(node: Node) -> Node | None:
    """Padding is made of zeros, which one type cannot spell."""
    if node.operands[0].dtype is not DType.F8E8M0FNU:
        return None
    return node.with_operands([build.convert(x, DType.F32) for x in node.operands])


@_RULES.on(Op.SELECT_AND_SCATTER)
def complex_select_and_scatter(node: Node) -> Node | None:
    from hlow.passes.expanders import windows

    return windows.select_and_scatter(node) if node.dtype.is_complex else None


@_RULES.on(Op.REPLICA_ID, Op.PARTITION_ID)
def only_device(node: Node) -> Node:
    return build.full(node.shape, 0)
