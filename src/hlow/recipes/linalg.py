"""Cholesky and triangular solve as routines, and small operations on batches of matrices."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from hlow.ir import Dims, Node, Op, build, make
from hlow.ir.dtypes import S32
from hlow.ir.rewrite import Rules
from hlow.recipes import routines, small_solvers
from hlow.recipes.routines import transposed
from hlow.recipes.slices import take
from hlow.target import Target

_WORTH_TRANSPOSING = 128
_MOST_UNROLLED_SWAPS = 8


def rules(target: Target) -> Rules:
    """Rules that leave no CHOLESKY or TRIANGULAR_SOLVE."""
    found = Rules()
    found.on(Op.CHOLESKY)(_cholesky)
    found.on(Op.TRIANGULAR_SOLVE)(lambda node: _triangular_solve(target, node))
    if target.is_gpu:  # a CPU's own kernels compile sooner than the plain ops would
        found.on(Op.ROUTINE)(small_solvers.expand)
    return found


def _cholesky(node: Node) -> Node:
    lower = node.attrs["lower"]
    factor, info = cholesky_with_info(_widened(node.operands[0]), lower=lower)
    factor = build.select(triangle(factor.dims, lower=lower), factor, 0)
    return build.convert(where_items(info.eq(0), factor, nan_like(factor)), node.dtype)


def cholesky_with_info(a: Node, *, lower: bool) -> tuple[Node, Node]:
    """The factor in one triangle of `a`, and the number of the first pivot that is not positive, or 0."""
    factor, info = routines.call("cholesky", a if lower else transposed(a))
    return factor if lower else transposed(factor), info


def _triangular_solve(target: Target, node: Node) -> Node:
    # Transposing the whole equation costs nothing, since a routine takes its matrices by columns.
    a, b = (transposed(_widened(x)) for x in node.operands)
    attrs = node.attrs
    adjoint = attrs["transpose_a"] == "ADJOINT" and a.dtype.is_complex
    transpose = attrs["transpose_a"] != "NO_TRANSPOSE" and not adjoint
    left, lower = not attrs["left_side"], not attrs["lower"]
    solve = partial(routines.call, "triangular_solve", unit=attrs["unit_diagonal"])
    if target.is_gpu or a.dtype.is_complex:
        (x,) = solve(a, b, left=left, lower=lower, transpose=transpose, adjoint=adjoint)
        return build.convert(transposed(x), node.dtype)
    # A CPU's own kernel solves from the right only, and reads the triangle once for every few right-hand sides.
    b, transpose = (transposed(b), not transpose) if left else (b, transpose)
    if transpose and min(b.dims[-2:]) >= _WORTH_TRANSPOSING:
        a, lower, transpose = transposed(a), not lower, False
    (x,) = solve(a, b, lower=lower, transpose=transpose)
    return build.convert(x if left else transposed(x), node.dtype)


def _widened(x: Node) -> Node:
    return build.convert(x, x.dtype.accumulator)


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
    """An iterative routine, which may never end on a matrix that is not finite: that gives NaN and an info of -1."""
    transposed(a)  # refuses what is not a matrix
    parts = (make(Op.REAL, a), make(Op.IMAG, a)) if a.dtype.is_complex else (a,)
    finite = [make(Op.IS_FINITE, part) for part in parts]
    ok = build.reduce(Op.AND, finite[0] & finite[-1], range(a.shape.rank)[-2:])
    results = routines.call(name, where_items(ok, a, 0), **options)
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
