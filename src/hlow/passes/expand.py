"""Replace hard ops by the easy ones that the back ends have kernels for."""

from __future__ import annotations

from functools import cache

from hlow.ir import Computation, DType, Node, Op, build, make
from hlow.ir.rewrite import Rules, rewrite
from hlow.passes.reducers import sole_op
from hlow.passes.simplify.movement import take_element
from hlow.recipes import batch_norm, casts, collectives, elementary, fft, linalg, loops, products, random, windows
from hlow.recipes.fft_boundary import transform_pairs
from hlow.target import Target

_RULES = Rules()
_RULES.on(Op.BATCH_NORM_GRAD)(batch_norm.grad)
_RULES.on(Op.BATCH_NORM_INFERENCE)(batch_norm.inference)
_RULES.on(Op.BATCH_NORM_TRAINING)(batch_norm.training)
_RULES.on(*collectives.COLLECTIVES)(collectives.alone)
_RULES.on(Op.DOT, Op.CONVOLUTION)(products.with_one_operand_type)
_RULES.on(Op.GET_TUPLE_ELEMENT)(take_element)
_RULES.on(Op.MAP)(loops.mapped)
_RULES.on(Op.RAGGED_DOT)(products.ragged_dot)
_RULES.on(Op.RNG)(random.rng)
_RULES.on(Op.RNG_BIT_GENERATOR)(random.rng_bit_generator)
_RULES.on(Op.SCAN)(loops.scan)
_RULES.on(Op.STOCHASTIC_CONVERT)(casts.stochastic_convert)


def expand(computation: Computation, target: Target) -> Computation:
    """Spell each hard op with its recipe, in callees too. Complex arithmetic is left to `split_complex`.

    Before:
        y = f32[8] clamp(low, x, high)
    After:
        m = f32[8] maximum(x, low)
        y = f32[8] minimum(m, high)
    """
    return transform_pairs(rewrite(computation, _rules_for(target)))


@cache
def _rules_for(target: Target) -> Rules:
    return Rules(_RULES, linalg.rules(target), fft.rules(target))


@_RULES.on(Op.CLAMP)
def clamp(node: Node) -> Node:
    low, x, high = node.operands
    return x.apply(Op.MAXIMUM, low).apply(Op.MINIMUM, high)


@_RULES.on(*elementary.FUNCTIONS)
def real_function(node: Node) -> Node | None:
    return None if node.dtype.is_complex else elementary.FUNCTIONS[node.op](*node.operands)


@_RULES.on(Op.BITCAST_CONVERT)
def bitcast_convert(node: Node) -> Node | None:
    (x,) = node.operands
    is_easy = x.dtype.bits == node.dtype.bits and not (x.dtype.is_complex or node.dtype.is_complex)
    return None if is_easy else casts.bitcast(x, node.shape)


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
    return windows.select_and_scatter(node) if node.dtype.is_complex else None


@_RULES.on(Op.REPLICA_ID, Op.PARTITION_ID)
def only_device(node: Node) -> Node:
    return build.full(node.shape, 0)
