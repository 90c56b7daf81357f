"""Ops that only move elements."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hlow.interpreter.casts import convert, widened
from hlow.ir import Dims, Shape
from hlow.ir.attributes import Padding, Range, WindowAxis
from hlow.ir.shapes import other_axes
from hlow.ir.trees import Array


def _in_axes(x: Array, axes: Sequence[int], rank: int) -> Array:
    """Axis i of `x` as axis `axes[i]` of `rank`; the others have size 1."""
    return np.expand_dims(x.transpose(np.argsort(axes).tolist()), other_axes(rank, axes))


def _counting(dims: Dims, axis: int) -> Array:
    return _in_axes(np.arange(dims[axis]), [axis], len(dims))


def iota(*, result: Shape, iota_dimension: int) -> Array:
    return np.broadcast_to(convert(_counting(result.dims, iota_dimension), result.dtype), result.dims)


def broadcast(x: Array, *, result: Shape, dimensions: Dims) -> Array:
    return np.broadcast_to(_in_axes(x, dimensions, result.rank) if dimensions else x, result.dims)


def _part(ranges: Sequence[Sequence[int]]) -> tuple[Any, ...]:
    return (*[slice(*each) for each in ranges], ...)  # the ellipsis keeps a rank-0 array an array


def sliced(x: Array, *, slice: Sequence[Range]) -> Array:
    return np.asarray(x[_part(slice)])


def pad(x: Array, value: Array, *, padding: Sequence[Padding]) -> Array:
    places = [low + np.arange(n) * (interior + 1) for (low, _, interior), n in zip(padding, x.shape)]
    dims = [low + high + n + max(n - 1, 0) * interior for (low, high, interior), n in zip(padding, x.shape)]
    kept = [np.flatnonzero((at >= 0) & (at < n)) for at, n in zip(places, dims)]
    out = np.full(dims, value, x.dtype)
    if all(k.size for k in kept):
        targets = [(at[k[0]], at[k[-1]] + 1, p.interior + 1) for at, k, p in zip(places, kept, padding)]
        out[_part(targets)] = x[_part([(k[0], k[-1] + 1) for k in kept])]
    return out


def _clamped_window(dims: Dims, starts: Sequence[Array], sizes: Dims) -> tuple[Any, ...]:
    firsts = [min(max(int(start), 0), n - size) for start, n, size in zip(starts, dims, sizes)]
    return _part([(first, first + size) for first, size in zip(firsts, sizes)])


def dynamic_slice(x: Array, *starts: Array, dynamic_slice_sizes: Dims) -> Array:
    return np.asarray(x[_clamped_window(x.shape, starts, dynamic_slice_sizes)])


def dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    out = x.copy()
    out[_clamped_window(x.shape, starts, update.shape)] = update
    return out


def window_padded(x: Array, fill: Array, window: Sequence[WindowAxis]) -> Array:
    return pad(x, fill, padding=[Padding(w.low, w.high, w.base_dilation - 1) for w in window])


def window_tap(padded: Array, starts: Sequence[int], window: Sequence[WindowAxis], counts: Sequence[int]) -> Array:
    """The element at one place in every window, given where the first window has it."""
    return sliced(padded, slice=[Range(at, at + n * w.stride, w.stride) for at, n, w in zip(starts, counts, window)])


def window_taps(x: Array, fill: Array, window: Sequence[WindowAxis]) -> Iterator[Array]:
    """The tap of each place within a window, in row-major order; none if there are no windows."""
    counts = [w.positions(n) for w, n in zip(window, x.shape)]
    if all(counts):
        padded = window_padded(x, fill, window)
        for place in np.ndindex(*[w.size for w in window]):
            yield window_tap(padded, [i * w.window_dilation for i, w in zip(place, window)], window, counts)


def window_starts(
    indices: Array, vector_axis: int, indexed: Dims, batching: tuple[Dims, Dims], operand_rank: int
) -> list[Array]:
    """For each axis of a gather's or scatter's operand, where each of the windows starts."""
    indices = np.minimum(widened(indices), np.iinfo(np.int64).max).astype(np.int64)
    vectors = np.moveaxis(indices, vector_axis, 0) if vector_axis < indices.ndim else indices[None]
    batch = vectors.shape[1:]
    starts = dict(zip(indexed, vectors))
    for ours, theirs in zip(*batching):
        starts[ours] = _counting(batch, theirs - 1 if theirs > vector_axis else theirs)
    return [np.broadcast_to(starts.get(axis, 0), batch) for axis in range(operand_rank)]


def window_elements(starts: Sequence[Array], operand: Dims, spanned: Dims, dims: Dims, window_axes: Dims) -> Array:
    """The operand's linear index for each element of windows laid out as `dims`.

    Axis `window_axes[i]` of `dims` runs along axis `spanned[i]` of the operand; the others pick a window.
    """
    index = np.zeros((), np.int64)
    for axis, start in enumerate(starts):
        within = _counting(dims, window_axes[spanned.index(axis)]) if axis in spanned else 0
        index = index * operand[axis] + np.expand_dims(start, window_axes) + within
    return np.broadcast_to(index, dims)


def gather(
    x: Array,
    indices: Array,
    *,
    result: Shape,
    offset_dims: Dims,
    collapsed_slice_dims: Dims,
    start_index_map: Dims,
    operand_batching_dims: Dims,
    start_indices_batching_dims: Dims,
    index_vector_dim: int,
    slice_sizes: Dims,
    indices_are_sorted: bool,
) -> Array:
    if not result.size:
        return np.empty(result.dims, x.dtype)
    batching = operand_batching_dims, start_indices_batching_dims
    starts = window_starts(indices, index_vector_dim, start_index_map, batching, x.ndim)
    starts = [np.clip(start, 0, n - max(size, 1)) for start, n, size in zip(starts, x.shape, slice_sizes)]
    spanned = other_axes(x.ndim, collapsed_slice_dims, operand_batching_dims)
    return np.asarray(x.ravel()[window_elements(starts, x.shape, spanned, result.dims, offset_dims)])
