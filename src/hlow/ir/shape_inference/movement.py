"""Shape inference for ops that only move elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hlow.errors import ShapeError
from hlow.ir.attributes import Padding, Range
from hlow.ir.dtypes import S32, DType
from hlow.ir.shape_inference import checks
from hlow.ir.shape_inference.checks import Callee, as_array, only_axis
from hlow.ir.shapes import AnyShape, Dims, Shape, other_axes, tuple_unless_one


def constant(*, value: Any) -> Shape:
    return Shape(DType.of(value.dtype), value.shape)


def iota(*, result: AnyShape, iota_dimension: int) -> Shape:
    checks.axes(as_array(result), [iota_dimension], "iota_dimension")
    return as_array(result)


def broadcast(x: Shape, *, result: AnyShape, dimensions: Dims) -> Shape:
    out = as_array(result)
    checks.per_axis(x, dimensions, "dimensions")
    checks.axes(out, dimensions, "dimensions")
    if x.dtype is not out.dtype or x.dims != tuple([out.dims[d] for d in dimensions]):
        raise ShapeError(f"{x} does not match axes {list(dimensions)} of {out}", attr="dimensions")
    return out


def reshape(x: Shape, *, result: AnyShape, inferred_dimension: int = -1) -> Shape:
    out = as_array(result)
    if x.dtype is not out.dtype or x.size != out.size:
        raise ShapeError(f"{x} cannot be reshaped to {out}: the type and the element count must stay")
    return out


def dynamic_reshape(x: Shape, *sizes: Shape, result: AnyShape) -> Shape:
    out = reshape(x, result=result)
    if list(sizes) != [Shape(S32)] * out.rank:
        raise ShapeError(f"expected one s32[] size for each axis of {out}")
    return out


def bitcast(x: Shape, *, result: AnyShape) -> Shape:
    out = as_array(result)
    if x.nbytes != out.nbytes:
        raise ShapeError(f"{x} and {out} must take the same memory")
    return out


def transpose(x: Shape, *, dimensions: Dims) -> Shape:
    if sorted(dimensions) != list(range(x.rank)):
        raise ShapeError(f"dimensions must name each axis of {x} once", attr="dimensions")
    return x.with_dims([x.dims[d] for d in dimensions])


def reverse(x: Shape, *, dimensions: Dims) -> Shape:
    checks.axes(x, dimensions, "dimensions")
    return x.with_dims(x.dims)


def sliced(x: Shape, *, slice: Sequence[Range]) -> Shape:
    checks.per_axis(x, slice, "slice")
    checks.amounts(slice, "slice")
    for (start, limit, stride), size in zip(slice, x.dims):
        if not 0 <= start <= limit <= size or stride < 1:
            raise ShapeError(f"[{start}:{limit}:{stride}] does not lie in an axis of size {size} of {x}", attr="slice")
    return x.with_dims(len(range(*bounds)) for bounds in slice)


def pad(x: Shape, value: Shape, *, padding: Sequence[Padding]) -> Shape:
    checks.scalar_of(x, value, "the padding value")
    checks.per_axis(x, padding, "padding")
    checks.amounts(padding, "padding")
    dims = [low + high + n + max(n - 1, 0) * interior for (low, high, interior), n in zip(padding, x.dims)]
    if any(n < 0 for n in dims) or any(p.interior < 0 for p in padding):
        raise ShapeError(f"this padding of {x} has a negative size or interior", attr="padding")
    if any(low < 0 or high < 0 for low, high, _ in padding):
        checks.stretched(x.dims, padding, "padding")
    return x.with_dims(dims)


def concatenate(x: Shape, *others: Shape, dimensions: Dims) -> Shape:
    axis = only_axis(x, dimensions)
    before, after = x.dims[:axis], x.dims[axis + 1 :]
    for y in others:
        if y.dtype is not x.dtype or y.rank != x.rank or (y.dims[:axis], y.dims[axis + 1 :]) != (before, after):
            raise ShapeError(f"{x} and {y} may differ only along axis {axis}")
    return x.with_dims((*before, sum(y.dims[axis] for y in (x, *others)), *after))


def _check_starts(x: Shape, starts: Sequence[Shape]) -> None:
    if len(starts) != x.rank or any(start.rank or not start.dtype.is_integer for start in starts):
        raise ShapeError(f"expected one integer scalar start for each axis of {x}, not {list(starts)}")


def _check_fits(x: Shape, sizes: Dims, attr: str) -> None:
    if len(sizes) != x.rank or not all(0 <= size <= n for size, n in zip(sizes, x.dims)):
        raise ShapeError(f"a window of sizes {list(sizes)} does not fit in {x}", attr=attr)


def dynamic_slice(x: Shape, *starts: Shape, dynamic_slice_sizes: Dims) -> Shape:
    _check_starts(x, starts)
    _check_fits(x, dynamic_slice_sizes, "dynamic_slice_sizes")
    return x.with_dims(dynamic_slice_sizes)


def dynamic_update_slice(x: Shape, update: Shape, *starts: Shape) -> Shape:
    _check_starts(x, starts)
    _check_fits(x, update.dims, "update")
    if update.dtype is not x.dtype:
        raise ShapeError(f"the update {update} must have the element type of {x}")
    return x.with_dims(x.dims)


def _index_batch(x: Shape, indices: Shape, vector_axis: int, indexed: Dims, batching: tuple[Dims, Dims]) -> Dims:
    """Check the indices of a gather or scatter, and give the sizes of all their axes but the vector's."""
    checks.kind(indices, "su")
    if not 0 <= vector_axis <= indices.rank:
        raise ShapeError(f"index_vector_dim must be from 0 to the rank of {indices}", attr="index_vector_dim")
    length = indices.dims[vector_axis] if vector_axis < indices.rank else 1
    if length != len(indexed):
        raise ShapeError(f"each index in {indices} has {length} parts, but {len(indexed)} axes are indexed")
    ours, theirs = batching
    checks.axes(x, indexed + ours, "the indexed and batching axes")
    checks.axes(indices, theirs, "the batching axes")
    if vector_axis in theirs or [x.dims[d] for d in ours] != [indices.dims[d] for d in theirs]:
        raise ShapeError(f"the batching axes of {x} and {indices} must have the same sizes")
    return tuple(n for d, n in enumerate(indices.dims) if d != vector_axis)


def _check_window_axes(axes: Dims, count: int, rank: int, attr: str) -> None:
    if len(axes) != count or list(axes) != sorted(set(axes)) or not all(0 <= d < rank for d in axes):
        raise ShapeError(f"{attr} must name {count} of {rank} axes in rising order, not {list(axes)}", attr=attr)


def gather(
    x: Shape,
    indices: Shape,
    *,
    offset_dims: Dims,
    collapsed_slice_dims: Dims,
    start_index_map: Dims,
    operand_batching_dims: Dims,
    start_indices_batching_dims: Dims,
    index_vector_dim: int,
    slice_sizes: Dims,
    indices_are_sorted: bool,
) -> Shape:
    batching = operand_batching_dims, start_indices_batching_dims
    batch = _index_batch(x, indices, index_vector_dim, start_index_map, batching)
    _check_fits(x, slice_sizes, "slice_sizes")
    dropped = collapsed_slice_dims + operand_batching_dims
    checks.axes(x, dropped, "collapsed_slice_dims")
    if any(slice_sizes[d] > 1 for d in dropped):
        raise ShapeError("a collapsed or batching axis must have slice size 1", attr="slice_sizes")
    window = [slice_sizes[d] for d in other_axes(x.rank, dropped)]
    rank = len(window) + len(batch)
    _check_window_axes(offset_dims, len(window), rank, "offset_dims")
    window_sizes, batch_sizes = iter(window), iter(batch)
    out = x.with_dims([next(window_sizes if d in offset_dims else batch_sizes) for d in range(rank)])
    if out.size and not x.size:
        raise ShapeError(f"there is nothing to gather from {x}")
    return out


def scatter(
    *operands: Shape,
    update_window_dims: Dims,
    inserted_window_dims: Dims,
    scatter_dims_to_operand_dims: Dims,
    input_batching_dims: Dims,
    scatter_indices_batching_dims: Dims,
    index_vector_dim: int,
    to_apply: Callee,
    indices_are_sorted: bool,
    unique_indices: bool,
) -> AnyShape:
    count = len(operands) // 2
    if count == 0 or len(operands) % 2 == 0:
        raise ShapeError("expected some arrays, the indices, and an update for each array")
    arrays, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    checks.same_dims(*arrays)
    checks.same_dims(*updates)
    x, update = arrays[0], updates[0]
    batching = input_batching_dims, scatter_indices_batching_dims
    batch = _index_batch(x, indices, index_vector_dim, scatter_dims_to_operand_dims, batching)
    checks.axes(x, inserted_window_dims + input_batching_dims, "inserted_window_dims")
    spanned = other_axes(x.rank, inserted_window_dims, input_batching_dims)
    _check_window_axes(update_window_dims, len(spanned), update.rank, "update_window_dims")
    if tuple(update.dims[d] for d in other_axes(update.rank, update_window_dims)) != batch:
        raise ShapeError(f"the update {update} must have one window for each index in {indices}")
    if any(update.dims[u] > x.dims[d] for u, d in zip(update_window_dims, spanned)):
        raise ShapeError(f"the windows of {update} do not fit in {x}", attr="update_window_dims")
    if any(array.dtype is not each.dtype for array, each in zip(arrays, updates)):
        raise ShapeError(f"the updates {list(updates)} must have the element types of {list(arrays)}")
    scalars = [Shape(array.dtype) for array in arrays]
    checks.call(to_apply, scalars * 2, tuple_unless_one(scalars), "to_apply")
    return tuple_unless_one([array.with_dims(x.dims) for array in arrays])


def get_dimension_size(x: Shape, *, dimensions: Dims) -> Shape:
    checks.fits_s32(x.dims[only_axis(x, dimensions)], "a size")
    return Shape(S32)


def set_dimension_size(x: Shape, size: Shape, *, dimensions: Dims) -> Shape:
    checks.scalar_of(Shape(S32), size, "the size")
    get_dimension_size(x, dimensions=dimensions)
    return Shape(x.dtype, x.dims, dynamic=tuple(sorted({*x.dynamic, *dimensions})))
