"""Sort and top-k."""

from __future__ import annotations

import numpy as np

from hlow.interpreter.casts import total_order_key
from hlow.interpreter.values import Lanewise, Value, tuple_unless_one
from hlow.ir import Dims
from hlow.ir.trees import Array


def sort(*arrays: Array, dimensions: Dims, is_stable: bool, to_apply: Lanewise) -> Value:
    """A stable merge sort of every row at once. It gives a permutation even if the comparator is not an order."""
    rows, width = [np.moveaxis(x, dimensions[0], -1) for x in arrays], 1
    while width < rows[0].shape[-1]:
        rows = _merged(rows, width, to_apply)
        width *= 2
    return tuple_unless_one(np.moveaxis(x, -1, dimensions[0]) for x in rows)


def _merged(rows: list[Array], width: int, precedes: Lanewise) -> list[Array]:
    """Merge each pair of sorted runs: every element of the right one finds its place in the left by bisection."""
    is_right = np.arange(rows[0].shape[-1]) // width % 2 == 1
    pair_starts, within = np.divmod(np.flatnonzero(is_right) - width, 2 * width)
    rights = [x[..., is_right] for x in rows]
    after = np.broadcast_to(pair_starts * 2 * width, rights[0].shape)
    for step in [width >> i for i in range(1, width.bit_length())] + [1]:
        lefts = [np.take_along_axis(x, after + step - 1, -1) for x in rows]
        after = after + step * ~precedes(*[x for both in zip(rights, lefts) for x in both])[0]
    from_right = np.zeros(rows[0].shape, bool)
    np.put_along_axis(from_right, np.maximum.accumulate(after, -1) + within, True, -1)
    merged = [np.empty(x.shape, x.dtype) for x in rows]
    for out, x, right in zip(merged, rows, rights):
        out[from_right], out[~from_right] = right.ravel(), x[..., ~is_right].ravel()
    return merged


def top_k(x: Array, *, k: int, largest: bool) -> tuple[Array, Array]:
    key = total_order_key(x)
    order = np.argsort(~key if largest else key, kind="stable")[..., :k]
    return np.take_along_axis(x, order, -1), order.astype(np.int32)
