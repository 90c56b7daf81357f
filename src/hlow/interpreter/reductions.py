"""Ops that have a reducer. Elements always meet in their own order, earlier on the left."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from hlow.analysis.reducers import sole_op
from hlow.interpreter.casts import dtype_of, narrowed, widened
from hlow.interpreter.movement import window_elements, window_padded, window_starts, window_tap, window_taps
from hlow.interpreter.values import Lanewise, Value, tuple_unless_one
from hlow.ir import Dims, Op
from hlow.ir.attributes import WindowAxis
from hlow.ir.shapes import other_axes
from hlow.ir.trees import Array

Combine = Callable[..., list[Array]]

_LONGEST_SERIAL = 32  # longer rows are first combined in pairs


def _accumulated(run: Callable[..., list[Array]], operands: Sequence[Array], reducer: Lanewise) -> Value:
    """Call `run(inputs, initial values, combine)`. A sum is kept in a wide type, and rounded once."""
    if sole_op(reducer.computation) is Op.ADD:
        x, initial = map(widened, operands)
        return narrowed(run([x], [initial], lambda a, b: [a + b])[0], dtype_of(operands[0]))
    count = len(operands) // 2
    return tuple_unless_one(map(np.asarray, run(operands[:count], operands[count:], reducer)))


def _in_series(initial: Sequence[Array], dims: Dims, terms: Iterable[Sequence[Array]], combine: Combine) -> list[Array]:
    totals = [np.broadcast_to(value, dims) for value in initial]
    for term in terms:
        totals = combine(*totals, *term)
    return totals


def reduce(*operands: Array, dimensions: Dims, to_apply: Lanewise) -> Value:
    dims, kept = operands[0].shape, other_axes(operands[0].ndim, dimensions)
    result, length = tuple(dims[d] for d in kept), math.prod(dims[d] for d in dimensions)

    def run(inputs: Sequence[Array], initial: Sequence[Array], combine: Combine) -> list[Array]:
        rows = [x.transpose(*sorted(dimensions), *kept).reshape(length, *result) for x in inputs]
        while (count := len(rows[0])) > _LONGEST_SERIAL:
            pairs = combine(*[x[0 : count - 1 : 2] for x in rows], *[x[1::2] for x in rows])
            rows = [np.concatenate([paired, x[count - count % 2 :]]) for paired, x in zip(pairs, rows)]
        return _in_series(initial, result, ([x[i, ...] for x in rows] for i in range(count)), combine)

    return _accumulated(run, operands, to_apply)


def _doubling_runs(
    runs: list[Array], window: Sequence[WindowAxis], counts: Dims, combine: Combine
) -> Iterator[list[Array]]:
    """Windows that are long on one axis, as a few parts: the totals of runs of 1, 2, 4... elements."""
    axis = max(range(len(window)), key=lambda d: window[d].size)
    size, reach, starts = window[axis].size, window[axis].window_dilation, [0] * len(window)
    before = (slice(None),) * axis
    while size:
        if size & 1:
            yield [window_tap(x, starts, window, counts) for x in runs]
            starts[axis] += reach
        runs = combine(*[x[(*before, slice(-reach))] for x in runs], *[x[(*before, slice(reach, None))] for x in runs])
        size, reach = size >> 1, reach * 2


def reduce_window(*operands: Array, window: Sequence[WindowAxis], to_apply: Lanewise) -> Value:
    result = tuple(w.positions(n) for w, n in zip(window, operands[0].shape))

    def run(inputs: Sequence[Array], initial: Sequence[Array], combine: Combine) -> list[Array]:
        sizes = [w.size for w in window]
        if all(result) and math.prod(sizes) == max(sizes, default=1) > _LONGEST_SERIAL:
            padded = [window_padded(x, fill, window) for x, fill in zip(inputs, initial)]
            return _in_series(initial, result, _doubling_runs(padded, window, result, combine), combine)
        taps = [window_taps(x, fill, window) for x, fill in zip(inputs, initial)]
        return _in_series(initial, result, zip(*taps), combine)

    return _accumulated(run, operands, to_apply)


def cumulative(*operands: Array, dimensions: Dims, is_reverse: bool, to_apply: Lanewise) -> Value:
    axis, order = dimensions[0], slice(None, None, -1 if is_reverse else 1)

    def run(inputs: Sequence[Array], initial: Sequence[Array], combine: Combine) -> list[Array]:
        rows, reach = [np.moveaxis(x, axis, 0) for x in inputs], 1
        while reach < len(rows[0]):
            joined = combine(*[x[:-reach] for x in rows], *[x[reach:] for x in rows])
            rows = [np.concatenate([x[order][:reach], new[order]])[order] for x, new in zip(rows, joined)]
            reach *= 2
        return [np.moveaxis(x, 0, axis) for x in _in_series(initial, rows[0].shape, [rows], combine)]

    return _accumulated(run, operands, to_apply)


def _updated(arrays: Sequence[Array], linear: Array, updates: Sequence[Array], combine: Combine) -> list[Array]:
    """Combine each update into the element at its linear index. Those that collide take turns, in their order."""
    results = [x.flatten() for x in arrays]
    by_index = np.argsort(linear, kind="stable")
    turns = np.arange(len(linear)) - np.searchsorted(linear[by_index], linear[by_index])
    by_turn = by_index[np.argsort(turns, kind="stable")]
    for chosen in np.split(by_turn, np.cumsum(np.bincount(turns)))[:-1]:
        at = linear[chosen]
        for result, new in zip(results, combine(*[x[at] for x in results], *[x[chosen] for x in updates])):
            result[at] = new
    return [x.reshape(arrays[0].shape) for x in results]


def scatter(
    *operands: Array,
    update_window_dims: Dims,
    inserted_window_dims: Dims,
    scatter_dims_to_operand_dims: Dims,
    input_batching_dims: Dims,
    scatter_indices_batching_dims: Dims,
    index_vector_dim: int,
    to_apply: Lanewise,
    **hints: Any,
) -> Value:
    count = len(operands) // 2
    arrays, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    dims, update_dims = arrays[0].shape, updates[0].shape
    batching = input_batching_dims, scatter_indices_batching_dims
    starts = window_starts(indices, index_vector_dim, scatter_dims_to_operand_dims, batching, len(dims))
    spanned = other_axes(len(dims), inserted_window_dims, input_batching_dims)
    sizes = {axis: update_dims[d] for axis, d in zip(spanned, update_window_dims)}
    # A window that is partly out of bounds is dropped whole, which JAX's `mode="drop"` relies on.
    fits = np.ones(update_dims, bool)
    for axis, start in enumerate(starts):
        fits &= np.expand_dims((start >= 0) & (start <= dims[axis] - sizes.get(axis, 1)), update_window_dims)
    linear = window_elements(starts, dims, spanned, update_dims, update_window_dims)
    by_window = (*other_axes(len(update_dims), update_window_dims), *update_window_dims)
    linear, *updates_kept = (x.transpose(by_window)[fits.transpose(by_window)] for x in (linear, *updates))
    return tuple_unless_one(_updated(arrays, linear, updates_kept, to_apply))


def select_and_scatter(
    x: Array, source: Array, initial: Array, *, window: Sequence[WindowAxis], select: Lanewise, scatter: Lanewise
) -> Array:
    nowhere = np.array(-1)  # the index of padding, which is never selected
    best, best_at = np.broadcast_to(initial, source.shape), np.broadcast_to(nowhere, source.shape)
    places = window_taps(np.arange(x.size).reshape(x.shape), nowhere, window)
    for candidate, at in zip(window_taps(x, initial, window), places):
        wins = (at != nowhere) & ((best_at == nowhere) | ~select(best, candidate)[0])
        best, best_at = np.where(wins, candidate, best), np.where(wins, at, best_at)
    found = best_at != nowhere
    return _updated([np.broadcast_to(initial, x.shape)], best_at[found], [source[found]], scatter)[0]
