"""The algebraic simplifier's rules for ops that only move elements. In XLA: AlgebraicSimplifier and TupleSimplifier.

The index algebra makes any chain of these free inside a kernel. The rules are here so that equal values look equal,
and so that other rules see through fewer layers.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlow.analysis.matmuls import has_many_axes
from hlow.ir import Node, Op, build, make
from hlow.ir.attributes import Range
from hlow.ir.rewrite import Rules

rules = Rules()
_MOST_PARTS = 32  # of one concatenation, to keep a kernel's operands and branches few
_MOST_LAYERS = 16  # that a slice looks through; with no bound, slices along a chain would take quadratic time


@rules.on(Op.GET_TUPLE_ELEMENT, first=[Op.TUPLE])
def take_element(node: Node) -> Node | None:
    (source,) = node.operands
    return source.operands[node.attrs["index"]] if source.op is Op.TUPLE else None


@rules.on(Op.RESHAPE, Op.TRANSPOSE, Op.REVERSE, Op.SLICE, Op.DYNAMIC_SLICE, Op.GATHER, first=[Op.BROADCAST])
def move_splat(node: Node) -> Node | None:
    match node.operands[0]:
        case Node(Op.BROADCAST, [x]) if not x.dims:
            return build.broadcast(x, node.dims)
    return None


@rules.on(Op.BROADCAST)
def fold_broadcast(node: Node) -> Node | None:
    (x,), axes = node.operands, node.attrs["dimensions"]
    if x.op is Op.BROADCAST:
        return build.broadcast(x.operands[0], node.dims, [axes[d] for d in x.attrs["dimensions"]])
    if 1 in x.dims:
        kept = [d for d, size in enumerate(x.dims) if size != 1]
        return build.broadcast(build.reshape(x, [x.dims[d] for d in kept]), node.dims, [axes[d] for d in kept])
    if x.dims and x.shape.size == node.shape.size and list(axes) == sorted(axes):
        return build.reshape(x, node.dims)
    return x if not node.dims else None


@rules.on(Op.RESHAPE)
def fold_reshape(node: Node) -> Node | None:
    (x,) = node.operands
    if not x.dims:
        return build.broadcast(x, node.dims)
    if x.op is Op.RESHAPE:
        return build.reshape(x.operands[0], node.dims)
    if x.op is Op.BROADCAST and [n for n in x.dims if n != 1] == [n for n in node.dims if n != 1]:
        moved = dict(zip(_long_axes(x), _long_axes(node)))
        return build.broadcast(x.operands[0], node.dims, [moved[d] for d in x.attrs["dimensions"]])
    return x if x.dims == node.dims else None


@rules.on(*[op for op in Op if op.elementwise], first=[Op.RESHAPE], last=[Op.RESHAPE])
def sink_reshapes_to_many_axes(node: Node) -> Node | None:
    """An index costs the compiler more with each axis, so work on the operands as they were, and reshape once."""
    sources = [x.operands[0] for x in node.operands if x.op is Op.RESHAPE]
    if len(sources) < len(node.operands) or len({x.dims for x in sources}) > 1:
        return None
    if not has_many_axes(node) or has_many_axes(sources[0]):
        return None
    return build.reshape(Node(node.op, tuple(sources), node.attrs, node.shape.with_dims(sources[0].dims)), node.dims)


def _long_axes(node: Node) -> list[int]:
    return [d for d, size in enumerate(node.dims) if size != 1]


@rules.on(Op.TRANSPOSE)
def fold_transpose(node: Node) -> Node | None:
    (x,), order = node.operands, node.attrs["dimensions"]
    moved = [d for d in order if x.dims[d] != 1]
    if moved == sorted(moved):
        return build.reshape(x, node.dims)
    if x.op is Op.TRANSPOSE:
        return build.transpose(x.operands[0], [x.attrs["dimensions"][d] for d in order])
    if x.op is Op.BROADCAST:
        return build.broadcast(x.operands[0], node.dims, [order.index(d) for d in x.attrs["dimensions"]])
    return None


@rules.on(Op.REVERSE)
def drop_reverse(node: Node) -> Node | None:
    return node.operands[0] if all(node.dims[d] == 1 for d in node.attrs["dimensions"]) else None


@rules.on(Op.SLICE)
def fold_slice(node: Node) -> Node | None:
    """Take a slice from the array that its elements come from, if only a few slices and concatenations lie between."""
    (x,), ranges = node.operands, node.attrs["slice"]
    for _ in range(_MOST_LAYERS):
        if x.dims == node.dims:
            return x
        if (behind := _slice_behind(x, ranges)) is None:
            return None if x is node.operands[0] else make(Op.SLICE, x, slice=ranges)
        x, ranges = behind
    return None


def _slice_behind(x: Node, ranges: Sequence[Range]) -> tuple[Node, Sequence[Range]] | None:
    """The same elements as a slice of one of the operands of `x`."""
    if x.op is Op.SLICE:
        picked = [range(*inner)[slice(*outer)] for inner, outer in zip(x.attrs["slice"], ranges)]
        return x.operands[0], [Range(r[0], r[-1] + 1, r.step) for r in picked]
    if x.op is Op.CONCATENATE:
        (axis,), before = x.attrs["dimensions"], 0
        start, limit, stride = ranges[axis]
        for part in x.operands:
            if before <= start and limit <= before + part.dims[axis]:
                return part, [*ranges[:axis], Range(start - before, limit - before, stride), *ranges[axis + 1 :]]
            before += part.dims[axis]
    return None


@rules.on(Op.DYNAMIC_SLICE)
def constant_dynamic_slice_as_slice(node: Node) -> Node | None:
    x, *starts = node.operands
    ranges = []
    for start, size, whole in zip(starts, node.dims, x.dims):
        if size < whole and start.op is not Op.CONSTANT:
            return None
        first = min(max(int(start.attrs["value"]), 0), whole - size) if size < whole else 0
        ranges.append(Range(first, first + size))
    return make(Op.SLICE, x, slice=ranges)


@rules.on(Op.DYNAMIC_UPDATE_SLICE)
def replace_whole(node: Node) -> Node | None:
    return node.operands[1] if node.operands[1].dims == node.dims else None


@rules.on(Op.PAD)
def drop_pad(node: Node) -> Node | None:
    """A pad that adds nothing is a slice, as the gradient of a pad is."""
    padding = node.attrs["padding"]
    if any(amount > 0 for axis in padding for amount in axis) or not node.shape.size:
        return None
    return make(Op.SLICE, node.operands[0], slice=[Range(-low, n - low) for (low, _, _), n in zip(padding, node.dims)])


@rules.on(Op.CONCATENATE)
def regroup_concatenate(node: Node) -> Node | None:
    parts, (axis,) = node.operands, node.attrs["dimensions"]
    if len(parts) > _MOST_PARTS:
        groups = [parts[i : i + _MOST_PARTS] for i in range(0, len(parts), _MOST_PARTS)]
        return build.concatenate([build.concatenate(group, axis) for group in groups], axis)
    return parts[0] if len(parts) == 1 else None
