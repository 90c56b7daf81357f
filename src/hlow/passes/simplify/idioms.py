"""Idiom recognition: a general op that is used for something narrower, which has a better kernel."""

from __future__ import annotations

from functools import cache, reduce

from hlow.analysis.reducers import monoid_ops, sole_op
from hlow.analysis.splats import splat_value
from hlow.ir import Computation, DType, Node, Op, Shape, build, make
from hlow.ir.attributes import WindowAxis
from hlow.ir.rewrite import Rules
from hlow.ir.shapes import other_axes

rules = Rules()


@rules.on(Op.REDUCE)
def reduce_no_axes(node: Node) -> Node | None:
    """Equinox asks `any` of a scalar in every condition, which would hide a loop's trip count."""
    if node.attrs["dimensions"] or (op := sole_op(node.attrs["to_apply"])) not in (Op.AND, Op.OR):
        return None
    x, initial = node.operands
    return x.apply(op, build.broadcast(initial, x.dims))


@rules.on(Op.REDUCE_WINDOW)
def window_as_scan(node: Node) -> Node | None:
    """A window as wide as its axis, that slides in from one end, is a running total."""
    window, dims = node.attrs["window"], node.operands[0].dims
    moving = [d for d, axis in enumerate(window) if axis != WindowAxis()]
    if len(moving) != 1 or not _padding_is_harmless(node):
        return None
    (d,) = moving
    forward, backward = WindowAxis(dims[d], low=dims[d] - 1), WindowAxis(dims[d], high=dims[d] - 1)
    if window[d] not in (forward, backward):
        return None
    reducer = node.attrs["to_apply"]
    return make(Op.CUMULATIVE, *node.operands, dimensions=(d,), is_reverse=window[d] == backward, to_apply=reducer)


def _padding_is_harmless(node: Node) -> bool:
    """The initial value should be the reducer's identity, but a sum that starts elsewhere counts its padding too."""
    ops = monoid_ops(node.attrs["to_apply"]) or ()
    return all(
        op in (Op.MAXIMUM, Op.MINIMUM, Op.AND, Op.OR) or splat_value(x) == build.identity_of(op, x.dtype)
        for op, x in zip(ops, node.operands[len(node.operands) // 2 :])
    )


@rules.on(Op.GET_TUPLE_ELEMENT, first=[Op.REDUCE])
def argmax_as_two_reductions(node: Node) -> Node | None:
    """JAX's argmax takes the first NaN, so its comparisons cannot be reordered. A maximum and then a minimum can."""
    match node:
        case Node(_, [Node(Op.REDUCE, [x, Node(Op.IOTA) as i, worst, first], attrs)], {"index": 1}):
            axes = attrs["dimensions"]
            if axes != (i.attrs["iota_dimension"],) or splat_value(first) != 0 or not i.dtype.is_integer:
                return None
            for op, direction in ((Op.MAXIMUM, "GT"), (Op.MINIMUM, "LT")):
                if attrs["to_apply"] == _arg_reducer(x.dtype, i.dtype, direction):
                    length, identity = x.dims[axes[0]], build.identity_of(op, x.dtype)
                    if identity is None or splat_value(worst) != identity or length > min(i.dtype.max, DType.S32.max):
                        return None
                    best = build.broadcast(build.reduce(op, x, axes), x.dims, other_axes(len(x.dims), axes))
                    is_best = x.eq(best) | x.ne(x) if x.dtype.is_float else x.eq(best)
                    candidates = build.select(is_best, build.iota(x.dims, axes[0]), DType.S32.max)
                    return build.convert(build.reduce(Op.MINIMUM, candidates, axes), i.dtype)
    return None


@cache
def _arg_reducer(dtype: DType, index_type: DType, direction: str) -> Computation:
    def pick(x: Node, i: Node, y: Node, j: Node) -> list[Node]:
        wins = x.apply(Op.COMPARE, y, direction=direction) | x.ne(x)
        return [build.select(wins, x, y), build.select(wins | (x.eq(y) & (i < j)), i, j)]

    return build.trace("pick", [Shape(dtype), Shape(index_type)] * 2, pick)


@rules.on(Op.SCATTER)
def scatter_one_window(node: Node) -> Node | None:
    """`x.at[i].set(y)` scatters one window: update that slice, unless it is out of bounds."""
    attrs, count = node.attrs, len(node.operands) // 2
    arrays, indices, updates = node.operands[:count], node.operands[count], node.operands[count + 1 :]
    indexed, dims = attrs["scatter_dims_to_operand_dims"], arrays[0].dims
    if any(updates[0].dims[d] != 1 for d in other_axes(len(updates[0].dims), attrs["update_window_dims"])):
        return None
    spanned = other_axes(len(dims), attrs["inserted_window_dims"], attrs["input_batching_dims"])
    extent = {d: updates[0].dims[u] for d, u in zip(spanned, attrs["update_window_dims"])}
    sizes = [extent.get(d, 1) for d in range(len(dims))]
    parts = dict(zip(indexed, build.scalars(build.reshape(indices, [len(indexed)]))))
    starts = [parts.get(d) or build.constant(0, indices.dtype) for d in range(len(dims))]
    tests = [(start >= 0) & (start <= min(dims[d] - sizes[d], start.dtype.max)) for d, start in parts.items()]
    inside = reduce(lambda a, b: a & b, tests, build.constant(True, DType.PRED))
    old = [make(Op.DYNAMIC_SLICE, x, *starts, dynamic_slice_sizes=sizes) for x in arrays]
    new = build.inline_elementwise(attrs["to_apply"], old + [build.reshape(x, sizes) for x in updates])
    if new is None:
        return None
    return build.tuple_unless_one(
        [make(Op.DYNAMIC_UPDATE_SLICE, x, build.select(inside, a, b), *starts) for x, a, b in zip(arrays, new, old)]
    )


@rules.on(Op.GATHER)
def gather_one_window(node: Node) -> Node | None:
    """Under `vmap`, `x[i]` gathers one window. As a slice, it is seen to be the one that `x.at[i]` updates."""
    (x, indices), attrs = node.operands, node.attrs
    indexed, sizes, along = attrs["start_index_map"], attrs["slice_sizes"], attrs["index_vector_dim"]
    if not indexed or indices.shape.size != len(indexed) or not node.shape.size:
        return None
    starts = [build.constant(0, indices.dtype)] * len(sizes)
    for i, d in enumerate(indexed):
        if sizes[d] < x.dims[d]:
            starts[d] = build.reshape(build.slice_along(indices, along, i, i + 1) if len(indexed) > 1 else indices, ())
    return build.reshape(make(Op.DYNAMIC_SLICE, x, *starts, dynamic_slice_sizes=sizes), node.dims)
