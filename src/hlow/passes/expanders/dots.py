"""Expanders for dots and convolutions of mixed types, and ragged dots. In XLA: OperandUpcaster, RaggedDotRewriter."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlow.indexing.rounding import power_below
from hlow.ir import Dims, DType, Node, Op, Shape, build, make
from hlow.ir.dtypes import F32, S32, S64
from hlow.ir.shapes import other_axes
from hlow.ir.slices import take, window_at, with_window_at

_TILE_SIZES = 32, 256  # the least and most of a ragged axis that one dot covers


def with_one_operand_type(node: Node) -> Node | None:
    """An operand of another kind than the result takes the result's type; then both take one that holds them."""
    x, y, *sizes = node.operands
    if x.dtype is y.dtype and x.dtype.is_complex == node.dtype.is_complex:
        return None
    x, y = (each if each.dtype.kind == node.dtype.kind else build.convert(each, node.dtype) for each in (x, y))
    common = x.dtype
    if x.dtype is not y.dtype:
        # Integers wrap, so theirs may be narrowed first. No narrow float need hold another.
        holders = [x.dtype, y.dtype, node.dtype, F32] if node.dtype.is_float else [x.dtype, y.dtype, node.dtype]
        common = node.dtype if node.dtype.is_integer else max(holders, key=lambda dtype: dtype.bits)
    return node.with_operands([build.convert(x, common), build.convert(y, common), *sizes])


def _plain_dot(node: Node, x: Node, y: Node, dims: Sequence[int], dtype: DType, dropped: Dims = ()) -> Node:
    """The dot that a ragged dot's attributes describe, where `y` has lost the axes in `dropped`."""
    attrs = {name: value for name, value in node.attrs.items() if name in Op.DOT.row.attrs}
    for name in ("rhs_batch_dims", "rhs_contracting_dims"):
        attrs[name] = tuple(d - sum(axis < d for axis in dropped) for d in attrs[name])
    return make(Op.DOT, x, y, shape=Shape(dtype, dims), **attrs)


def _over_tiles(node: Node, total: Node, step: Callable[..., Node]) -> Node:
    """Accumulate `step(total, x, y, group, start, member)` over the tiles of the ragged axis that each group touches.

    `member` tells which indices from `start` on belong to the group and to no earlier tile; its last axis is the
    tile's, and any others are those of the group sizes. So the work is about one dense dot's, not one for each group.
    """
    x, y, sizes = node.operands
    length, groups, last = x.dims[node.attrs["lhs_ragged_dims"][0]], sizes.dims[-1], len(sizes.dims) - 1
    if not (x.shape.size and y.shape.size and sizes.shape.size):
        return total
    tile = min(length, max(_TILE_SIZES[0], min(_TILE_SIZES[1], power_below(length // groups))))
    index = S32 if 2 * length <= S32.max else S64  # a start and a size are added before they are clamped
    sizes = build.convert(sizes, index).apply(Op.MAXIMUM, 0).apply(Op.MINIMUM, length)

    def one_tile(at: Node, total: Node, stop: Node, group: Node, begin: Node, end: Node, *operands: Node) -> list[Node]:
        start, dims = at.apply(Op.MINIMUM, length - tile), (*begin.dims, tile)
        indices = build.iota(dims, last, index) + start
        begin, end = (build.broadcast(bound, dims, range(last)) for bound in (begin.apply(Op.MAXIMUM, at), end))
        return [at + tile, step(total, *operands, group, start, (indices >= begin) & (indices < end))]

    def one_group(group: Node, begin: Node, total: Node, sizes: Node, *operands: Node) -> list[Node]:
        end = (begin + take(sizes, last, group)).apply(Op.MINIMUM, length)
        first, stop = build.reduce(Op.MINIMUM, begin, range(last)), build.reduce(Op.MAXIMUM, end, range(last))
        invariants = [stop, group, begin, end, *operands]
        _, total = build.loop([first, total], lambda at, _, stop, *rest: at < stop, one_tile, invariants)
        return [group + 1, end, total]

    state = [build.constant(0, S32), build.full(Shape(index, sizes.dims[:-1]), 0), total]
    return build.loop(state, lambda group, *_: group < groups, one_group, [sizes, x, y])[-1]


def _where_member(member: Node, axes: Dims, inside: Node, outside: Node | int) -> Node:
    """`axes` are those of `inside` that lead up to the ragged one, and then that one."""
    return build.select(build.broadcast(member, inside.dims, axes[-len(member.dims) :]), inside, outside)


def _ragged_rows(node: Node, number: int) -> Node:
    """Each group of the left's rows meets its own matrix on the right. `number` is that of the result's ragged axis."""
    (ragged,), (group_axis,) = node.attrs["lhs_ragged_dims"], node.attrs["rhs_group_dims"]

    def step(total: Node, x: Node, y: Node, group: Node, start: Node, member: Node) -> Node:
        old = window_at(total, number, start, member.dims[-1])
        rows = window_at(x, ragged, start, member.dims[-1])
        matrix = take(y, group_axis, group)
        new = _plain_dot(node, rows, matrix, old.dims, node.dtype, (group_axis,))
        return with_window_at(total, number, start, _where_member(member, tuple(range(number + 1)), new, old))

    return _over_tiles(node, build.full(node.shape, 0), step)


def _ragged_contraction(node: Node, number: int) -> Node:
    """Each group of the contracted axis has its own result. `number` counts batch and then contracted axes."""
    dtype = node.dtype.accumulator

    def step(total: Node, x: Node, y: Node, group: Node, start: Node, member: Node) -> Node:
        def masked(operand: Node, side: str) -> Node:
            axes = (node.attrs[f"{side}_batch_dims"] + node.attrs[f"{side}_contracting_dims"])[: number + 1]
            return _where_member(member, axes, window_at(operand, axes[-1], start, member.dims[-1]), 0)

        old = window_at(total, 0, group)
        dot = _plain_dot(node, masked(x, "lhs"), masked(y, "rhs"), old.dims[1:], dtype)
        return with_window_at(total, 0, group, old + build.reshape(dot, old.dims))

    return build.convert(_over_tiles(node, build.full(node.shape.with_dtype(dtype), 0), step), node.dtype)


def ragged_dot(node: Node) -> Node:
    x, y, _ = node.operands
    (ragged,), batch, contracting = (node.attrs[f"lhs_{role}_dims"] for role in ("ragged", "batch", "contracting"))
    if ragged in batch:
        return _plain_dot(node, x, y, node.dims, node.dtype)
    if ragged in contracting:
        return _ragged_contraction(node, (batch + contracting).index(ragged))
    return _ragged_rows(node, (batch + other_axes(len(x.dims), batch, contracting)).index(ragged))
