"""Small operations on batches of matrices, from which factorisations and solvers are built."""

from __future__ import annotations

from typing import Any

import numpy as np

from hlow.ir import Dims, Node, Op, build, library_calls, make
from hlow.ir.dtypes import S32
from hlow.ir.library_calls import transposed
from hlow.ir.slices import take

_MOST_UNROLLED_SWAPS = 8


def cholesky_with_info(a: Node, *, lower: bool) -> tuple[Node, Node]:
    """The factor in one triangle of `a`, and the number of the first pivot that is not positive, or 0."""
    factor, info = library_calls.call("cholesky", a if lower else transposed(a))
    return factor if lower else transposed(factor), info


def triangle(dims: Dims, *, lower: bool) -> Node:
    """True on and to one side of the diagonal."""
    row, column = build.iota(dims, len(dims) - 2), build.iota(dims, len(dims) - 1)
    return row >= column if lower else row <= column


def where_items(which: Node, x: Node, otherwise: Any) -> Node:
    """`x` for the items of its batch that `which` picks."""
    return build.select(build.broadcast(which, x.dims, range(which.shape.rank)), x, otherwise)


def nan_like(x: Node) -> complex:
    return complex(np.nan, np.nan) if x.dtype.is_complex else np.nan


def conjugate(x: Node) -> Node:
    return make(Op.COMPLEX, make(Op.REAL, x), -make(Op.IMAG, x)) if x.dtype.is_complex else x


def on_finite(name: str, a: Node, **options: Any) -> list[Node]:
    """An iterative solver, which may never end on a matrix that is not finite: that gives NaN and an info of -1."""
    transposed(a)  # refuses what is not a matrix
    parts = (make(Op.REAL, a), make(Op.IMAG, a)) if a.dtype.is_complex else (a,)
    finite = [make(Op.IS_FINITE, part) for part in parts]
    ok = build.reduce(Op.AND, finite[0] & finite[-1], range(a.shape.rank)[-2:])
    results = library_calls.call(name, where_items(ok, a, 0), **options)
    return [where_items(ok, x, -1 if x.dtype is S32 else nan_like(x)) for x in results]


def permutation_of(pivots: Node, size: int) -> Node:
    """The order of `size` rows after swapping row i with row `pivots[i]`, for each i in turn."""
    *batch, count = pivots.dims
    rows = build.iota((*batch, size), len(batch))

    def undo_swap(step: Node, rows: Node, pivots: Node) -> list[Node]:
        i = count - 1 - step
        other = build.broadcast(take(pivots, -1, i), rows.dims, range(len(batch)))
        return [step + 1, build.select(rows.eq(i), other, build.select(rows.eq(other), i, rows))]

    if count > _MOST_UNROLLED_SWAPS:
        return build.loop([build.constant(0, S32), rows], lambda step, *_: step < count, undo_swap, [pivots])[1]
    for step in range(count):
        _, rows = undo_swap(build.constant(step, S32), rows, pivots)
    return rows


def unpack_conjugate_pairs(imaginary: Node, vectors: Node) -> Node:
    """Complex eigenvectors, from real columns that hold a conjugate pair's two parts side by side."""
    rank = vectors.shape.rank
    sign = build.broadcast(imaginary, vectors.dims, (*range(rank - 2), rank - 1))
    before, after = (build.pad(vectors, 0, [(0, 0)] * (rank - 1) + [(shift, -shift)]) for shift in (1, -1))
    real = build.select(sign < 0, before, vectors)
    return make(Op.COMPLEX, real, build.select(sign < 0, -vectors, build.select(sign > 0, after, 0)))
