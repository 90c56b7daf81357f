"""Replace hard ops by the easy ones that the back ends have kernels for."""

from __future__ import annotations

from functools import cache

from hlow.errors import UnsupportedError
from hlow.ir import Computation, DType, Node, Op, TupleShape, build, make
from hlow.ir.rewrite import Rules, rewrite
from hlow.recipes import batch_norm, casts, elementary, fft, linalg, loops, products, random, windows
from hlow.recipes.fft_boundary import transform_pairs
from hlow.target import Target

COLLECTIVES = (
    Op.ALL_GATHER,
    Op.ALL_REDUCE,
    Op.ALL_TO_ALL,
    Op.COLLECTIVE_BROADCAST,
    Op.COLLECTIVE_PERMUTE,
    Op.REDUCE_SCATTER,
)

_RULES = Rules()
_RULES.on(Op.BATCH_NORM_GRAD)(batch_norm.grad)
_RULES.on(Op.BATCH_NORM_INFERENCE)(batch_norm.inference)
_RULES.on(Op.BATCH_NORM_TRAINING)(batch_norm.training)
_RULES.on(Op.DOT, Op.CONVOLUTION)(products.with_one_operand_type)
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


@_RULES.on(Op.GET_TUPLE_ELEMENT)
def element_of_tuple(node: Node) -> Node | None:
    (x,) = node.operands
    return x.operands[node.attrs["index"]] if x.op is Op.TUPLE else None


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
    reducer, dtype = node.attrs["to_apply"], node.operands[0].dtype
    is_sum = reducer.root.op is Op.ADD and set(reducer.root.operands) == set(reducer.parameters)
    if not is_sum or not dtype.is_narrow_float or build.identity_of(Op.ADD, dtype) is not None:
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


@_RULES.on(*COLLECTIVES)
def collective_of_one(node: Node) -> Node:
    groups = node.attrs.get("replica_groups") or node.attrs.get("source_target_pairs", ())
    is_permute = node.op is Op.COLLECTIVE_PERMUTE
    has_peers = any(map(any, groups)) if is_permute else any(len(group) > 1 for group in groups)
    is_dealt_out = node.op is Op.ALL_TO_ALL and not node.attrs["dimensions"] and len(node.operands) > 1
    if has_peers or is_dealt_out or list(node.type.leaves()) != [x.shape for x in node.operands]:
        remedy = "run it with hlow.compile(..., replicas=N) or hlow run --replicas N"
        raise UnsupportedError(f"this {node.op} spans several devices; {remedy}", node.span)
    results = [build.full(x.shape, 0) if is_permute and not groups else x for x in node.operands]
    return build.tuple_of(results) if isinstance(node.type, TupleShape) else results[0]
