"""Rules for reshapes, which must close the gaps that padding leaves between real elements."""

from __future__ import annotations

import math
from collections.abc import Iterator

from hlow.errors import UnsupportedError
from hlow.ir import Dims, Node, Op, build
from hlow.ir.shapes import strides_of
from hlow.ir.slices import take_many
from hlow.passes.dynamic_shapes.padded import Faults, Padded, product, s32


def _groups(old: Dims, new: Dims) -> Iterator[tuple[range, range]]:
    """The shortest runs of axes that hold the same elements before and after."""
    i = j = 0
    while i < len(old) or j < len(new):
        first_i, first_j = i, j
        i, j = min(i + 1, len(old)), min(j + 1, len(new))
        if first_i < i and first_j < j and (old[first_i] == 1) != (new[first_j] == 1):
            i, j = (i, first_j) if old[first_i] == 1 else (first_i, j)  # an axis of size 1 is a run by itself
        while (left := math.prod(old[first_i:i])) != (right := math.prod(new[first_j:j])):
            i, j = (i + 1, j) if left < right else (i, j + 1)
        yield range(first_i, i), range(first_j, j)


def _has_gaps(x: Padded, axes: range) -> bool:
    """Whether padding comes between real elements, as these axes are read in order."""
    outermost = next((d for d in axes if x.array.dims[d] > 1), axes.stop)
    return any(d > outermost for d in x.only(axes))


def reshape(node: Node, faults: Faults, x: Padded) -> Padded:
    out = Padded(build.reshape(x.array, node.dims), {})
    if not node.shape.size:
        return out
    groups = list(_groups(x.array.dims, node.dims))
    sizes = dict(_dynamic_size(node, new, product(map(x.size, old))) for old, new in groups if x.only(old) and new)
    for old, new in groups:
        if x.only(old) and not new and node.dims:  # an axis of bound 1 has gone, and may empty the array
            axis = next(iter(node.shape.dynamic or sizes), 0)
            sizes[axis] = Padded(out.array, sizes).size(axis) * product(map(x.size, old))
    return _refilled(node, faults, x, Padded(out.array, sizes), groups)


def _dynamic_size(node: Node, axes: range, count: Node) -> tuple[int, Node]:
    """Which of a run of the result's axes is dynamic, and its size when the run holds `count` elements."""
    marked = [d for d in axes if d == node.attrs["inferred_dimension"]] or [d for d in axes if d in node.shape.dynamic]
    if len(marked) > 1:
        raise UnsupportedError(f"this reshape does not settle the sizes of {node.type}; use dynamic-reshape", node.span)
    axis = (marked or axes)[0]
    return axis, count / math.prod(node.dims[d] for d in axes if d != axis)


def dynamic_reshape(node: Node, faults: Faults, x: Padded, *sizes: Padded) -> Padded:
    axes = node.shape.dynamic or range(node.shape.rank)
    checked = {d: faults.bounded(sizes[d].array, node.dims[d], node) for d in axes}
    everything = range(x.array.shape.rank), range(node.shape.rank)
    return _refilled(node, faults, x, Padded(build.reshape(x.array, node.dims), checked), [everything])


def _refilled(node: Node, faults: Faults, x: Padded, out: Padded, groups: list[tuple[range, range]]) -> Padded:
    """`out`, which is `x` reshaped padding and all, with each real element in its right place."""
    old, new = x.array.dims, node.dims
    before, after = (product(map(each.size, range(each.array.shape.rank))) for each in (x, out))
    faults.require(before.eq(after), node, "the dynamic sizes before and after hold different numbers of elements")
    if not node.shape.size or not any(_has_gaps(x, a) or _has_gaps(out, b) for a, b in groups):
        return out
    rank = s32(0)  # of each element of the result, among the real ones
    for axis in range(len(new)):
        rank = rank * out.size(axis) + build.iota(new, axis)
    flat_index = s32(0)
    for axis, stride in reversed(list(enumerate(strides_of(old)))):
        flat_index, rank = flat_index + rank.apply(Op.REMAINDER, x.size(axis)) * stride, rank / x.size(axis)
    return Padded(take_many(build.reshape(x.array, [node.shape.size]), 0, flat_index), out.sizes)
