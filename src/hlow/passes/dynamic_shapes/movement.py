"""Rules for elementwise ops, and for ops that move elements."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.ir import Node, Op, build, make
from hlow.ir.dtypes import S32, S64
from hlow.ir.shapes import other_axes
from hlow.passes.dynamic_shapes.padded import Faults, Padded, clamped, is_real, masked, rebuilt, refuse_dynamic, s32


def elementwise(node: Node, faults: Faults, *operands: Padded) -> Padded:
    refuse_dynamic(node, operands[0], [node.shape.rank])  # the axis that a widening bitcast-convert consumes
    return Padded(rebuilt(node, [x.array for x in operands]), faults.agreed(node, *[x.sizes for x in operands]))


def get_dimension_size(node: Node, faults: Faults, x: Padded) -> Padded:
    return Padded(x.size(node.attrs["dimensions"][0]), {})


def set_dimension_size(node: Node, faults: Faults, x: Padded, size: Padded) -> Padded:
    (axis,) = node.attrs["dimensions"]
    if size.array.op is Op.CONSTANT and size.array.attrs["value"] == node.dims[axis]:
        return Padded(x.array, x.only(other_axes(node.shape.rank, [axis])))  # XLA's way to make an axis static again
    return Padded(x.array, {**x.sizes, axis: faults.bounded(size.array, node.dims[axis], node)})


def pad_to_static(node: Node, faults: Faults, x: Padded) -> list[Padded]:
    sizes = map(x.size, range(x.array.shape.rank))
    return [Padded(each, {}) for each in (masked(x.array, x.sizes, 0), *sizes)]


def slice_to_dynamic(node: Node, faults: Faults, x: Padded, *sizes: Padded) -> Padded:
    axes = node.shape.dynamic or range(len(sizes))
    return Padded(x.array, {d: faults.bounded(sizes[d].array, node.dims[d], node) for d in axes})


def broadcast(node: Node, faults: Faults, x: Padded) -> Padded:
    return Padded(rebuilt(node, [x.array]), x.renumbered(enumerate(node.attrs["dimensions"])))


def transpose(node: Node, faults: Faults, x: Padded) -> Padded:
    pairs = [(old, new) for new, old in enumerate(node.attrs["dimensions"])]
    return Padded(rebuilt(node, [x.array]), x.renumbered(pairs))


def reverse(node: Node, faults: Faults, x: Padded) -> Padded:
    """Reversing puts the padding first, so slide the real elements back to the start."""
    array, dims, moved = rebuilt(node, [x.array]), node.dims, x.only(node.attrs["dimensions"])
    for axis, size in moved.items():
        doubled = build.pad(array, 0, [(0, n if d == axis else 0) for d, n in enumerate(dims)])
        starts = [n - size if d == axis else s32(0) for d, n in enumerate(dims)]
        array = make(Op.DYNAMIC_SLICE, doubled, *starts, dynamic_slice_sizes=dims)
    return Padded(array, x.sizes)


def sliced(node: Node, faults: Faults, x: Padded) -> Padded:
    sizes = {}
    for axis, size in x.sizes.items():
        start, _, stride = node.attrs["slice"][axis]
        # As in XLA, picking one element makes an axis static.
        if node.dims[axis] != 1 or x.array.dims[axis] == 1 or axis in node.shape.dynamic:
            sizes[axis] = clamped((size - start + (stride - 1)) / stride, node.dims[axis])
    return Padded(rebuilt(node, [x.array]), sizes)


def pad(node: Node, faults: Faults, x: Padded, value: Padded) -> Padded:
    sizes = {}
    for axis, size in x.sizes.items():
        low, high, interior = node.attrs["padding"][axis]
        gaps = (size - 1).apply(Op.MAXIMUM, 0)
        sizes[axis] = faults.bounded(size + gaps * interior + (low + high), node.dims[axis], node)
    return Padded(rebuilt(node, [masked(x.array, x.sizes, value.array), value.array]), sizes)


def concatenate(node: Node, faults: Faults, *parts: Padded) -> Padded:
    (axis,), rank = node.attrs["dimensions"], node.shape.rank
    sizes = faults.agreed(node, *[x.only(other_axes(rank, [axis])) for x in parts])
    if not any(axis in x.sizes for x in parts):
        return Padded(rebuilt(node, [x.array for x in parts]), sizes)
    array, end = build.full(node.shape, 0), s32(0)
    for part in parts:  # each overwrites the padding of the one before
        array = make(Op.DYNAMIC_UPDATE_SLICE, array, part.array, *[end if d == axis else s32(0) for d in range(rank)])
        end = end + part.size(axis)
    return Padded(array, {**sizes, axis: end})


def _at_most(index: Node, last: Node) -> Node:
    """An index of any integer type, clamped to lie from 0 to the s32 `last`."""
    last = clamped(last, min(index.dtype.max, S32.max))
    return clamped(index, build.convert(last, index.dtype))


def _whole_axes(x: Padded, window: Sequence[int]) -> dict[int, Node]:
    """A window as large as an axis's bound means the whole axis, whatever its size."""
    return x.only(d for d, n in enumerate(x.array.dims) if window[d] == n)


def dynamic_slice(node: Node, faults: Faults, x: Padded, *starts: Padded) -> Padded:
    firsts = [_at_most(start.array, x.size(d) - node.dims[d]) for d, start in enumerate(starts)]
    return Padded(rebuilt(node, [x.array, *firsts]), _whole_axes(x, node.dims))


def dynamic_update_slice(node: Node, faults: Faults, x: Padded, update: Padded, *starts: Padded) -> Padded:
    firsts = [_at_most(start.array, x.size(d) - update.size(d)) for d, start in enumerate(starts)]
    if not update.sizes:
        return Padded(rebuilt(node, [x.array, update.array, *firsts]), x.sizes)
    # Leave room for the update's padding, which would otherwise push its start back.
    window = update.array.dims
    room = [n if d in update.sizes else 0 for d, n in enumerate(window)]
    roomy = build.pad(x.array, 0, [(0, n) for n in room])
    old = make(Op.DYNAMIC_SLICE, roomy, *firsts, dynamic_slice_sizes=window)
    updated = make(Op.DYNAMIC_UPDATE_SLICE, roomy, masked(update.array, update.sizes, old), *firsts)
    return Padded(build.pad(updated, 0, [(0, -n) for n in room]), x.sizes)


def _per_index(indices: Node, vector_axis: int, scalars: Sequence[Node]) -> Node:
    """One scalar for each part of an index vector, in the shape of `indices`."""
    if vector_axis == indices.shape.rank:
        return build.broadcast(scalars[0], indices.dims)
    return build.broadcast(build.stack(scalars, 0), indices.dims, [vector_axis])


def gather(node: Node, faults: Faults, x: Padded, indices: Padded) -> Padded:
    attrs, starts = node.attrs, indices.array
    vector_axis, window, offsets = attrs["index_vector_dim"], attrs["slice_sizes"], attrs["offset_dims"]
    refuse_dynamic(node, indices, [vector_axis])
    if x.only(attrs["start_index_map"]):
        lasts = [x.size(d) - window[d] for d in attrs["start_index_map"]]
        starts = _at_most(starts, _per_index(starts, vector_axis, lasts))
    spanned = other_axes(len(window), attrs["collapsed_slice_dims"], attrs["operand_batching_dims"])
    batch = zip(other_axes(starts.shape.rank, [vector_axis]), other_axes(node.shape.rank, offsets))
    sizes = Padded(x.array, _whole_axes(x, window)).renumbered(zip(spanned, offsets)) | indices.renumbered(batch)
    return Padded(rebuilt(node.with_attrs(indices_are_sorted=False), [x.array, starts]), sizes)


def scatter(node: Node, faults: Faults, *operands: Padded) -> list[Padded]:
    """Scatter one more array, which tells the combiner whether each update is real."""
    attrs, count = node.attrs, len(operands) // 2
    arrays, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    x = Padded(arrays[0].array, faults.agreed(node, *[each.sizes for each in arrays]))
    vector_axis, window_axes, dims = attrs["index_vector_dim"], attrs["update_window_dims"], updates[0].array.dims
    refuse_dynamic(node, indices, [vector_axis])
    batch = zip(other_axes(indices.array.shape.rank, [vector_axis]), other_axes(len(dims), window_axes))
    update = Padded(updates[0].array, faults.agreed(node, indices.renumbered(batch), *[u.sizes for u in updates]))
    spanned = other_axes(x.array.shape.rank, attrs["inserted_window_dims"], attrs["input_batching_dims"])
    along, indexed = dict(zip(spanned, window_axes)), attrs["scatter_dims_to_operand_dims"]
    refuse_dynamic(node, update, [along[d] for d in indexed if d in along])
    starts = indices.array
    if x.only(indexed):
        lasts = [x.size(d) - (dims[along[d]] if d in along else 1) for d in indexed]
        starts = build.convert(starts, S64)
        starts = build.select(starts > build.convert(_per_index(starts, vector_axis, lasts), S64), -1, starts)
    targets, values = [each.array for each in arrays], [each.array for each in updates]
    attrs = {**attrs, "indices_are_sorted": False, "unique_indices": False}
    if update.sizes:
        values.append(is_real(dims, update.sizes))
        targets.append(build.full(x.array.shape.with_dtype(values[-1].dtype), False))

        def combine(*scalars: Node) -> list[Node]:
            old, unused, new, wanted = scalars[:count], scalars[count], scalars[count + 1 : -1], scalars[-1]
            combined = build.elements(build.inline(node.attrs["to_apply"], [*old, *new]))
            return [build.select(wanted, a, b) for a, b in zip(combined, old)] + [unused]

        attrs["to_apply"] = build.trace("combine", [t.shape.with_dims(()) for t in targets] * 2, combine)
    results = build.elements(make(Op.SCATTER, *targets, starts, *values, origin=node.origin, **attrs))
    return [Padded(each, x.sizes) for each in results[:count]]
