"""The custom calls of JAX's own kernels: Threefry, and loops down a matrix's rows."""

from __future__ import annotations

from hlow.decompositions.custom_calls.registry import CustomCall, Results, handles
from hlow.decompositions.linalg import permutation_of, where_items
from hlow.decompositions.random import threefry_2x32
from hlow.errors import ShapeError
from hlow.ir import Node, Op, build, make
from hlow.ir.dtypes import S32, U32
from hlow.ir.slices import take, with_axis, with_window_at


def _count_from(start: int) -> Node:
    return build.constant(start, S32)


def _with_row(x: Node, i: Node, row: Node) -> Node:
    axis = x.shape.rank - 2
    return with_window_at(x, axis, i, with_axis(row, axis))


def _entry(row: Node, j: int) -> Node:
    return take(row, -1, j)


def _times(row: Node, factor: Node) -> Node:
    return row * build.broadcast(factor, row.dims, range(factor.shape.rank))


@handles("(cu|hip)_lu_pivots_to_permutation")
def _permutation(call: CustomCall, pivots: Node) -> Results:
    if pivots.dtype is not S32 or not pivots.dims:
        raise ShapeError(f"expected vectors of s32, not {pivots.shape}")
    call.config.ignore("permutation_size")  # the result's shape says the same
    size, unmoved = call.result(0, 1).dims[-1], build.iota(pivots.dims, pivots.shape.rank - 1)
    return [permutation_of(build.select((pivots >= 0) & (pivots < size) & (unmoved < size), pivots, unmoved), size)]


@handles("(cu|hip)_cholesky_update_ffi")
def _cholesky_update(call: CustomCall, r: Node, w: Node) -> Results:
    """The upper factor of R'R + w w': a rotation with each row of R takes one more element of w to zero."""
    if not w.dims or r.shape != w.shape.with_dims(w.dims + w.dims[-1:]) or not w.dtype.is_float:
        raise ShapeError(f"{w.shape} cannot update {r.shape}")

    def rotate(i: Node, r: Node, w: Node) -> list[Node]:
        row = take(r, -2, i)
        x, y = take(row, -1, i), take(w, -1, i)
        size = abs(make(Op.COMPLEX, x, y))
        cosine, sine = build.select(y.eq(0), 1, x / size), build.select(y.eq(0), 0, y / size)
        return [i + 1, _with_row(r, i, _times(row, cosine) + _times(w, sine)), _times(w, cosine) - _times(row, sine)]

    return build.loop([_count_from(0), r, w], lambda i, *_: i < w.dims[-1], rotate)[1:] if w.dims[-1] else [r, w]


@handles("tridiagonal_solve_perturbed_ffi", "(cu|hip)_tridiagonal_solve_perturbed")
def _perturbed_tridiagonal_solve(call: CustomCall, below: Node, diagonal: Node, above: Node, b: Node) -> Results:
    """Elimination with partial pivoting, in which a pivot too small to divide by is made just large enough."""
    diagonals = {below.shape, diagonal.shape, above.shape}
    if b.dtype.kind not in "fc" or b.shape.rank < 2 or diagonals != {b.shape.with_dims(b.dims[:-1])}:
        raise ShapeError(f"the diagonals {below.shape}, {diagonal.shape} and {above.shape} cannot solve {b.shape}")
    if not b.shape.size:
        return [b]
    last, m = b.shape.rank - 1, b.dims[-2]
    above = build.select(build.iota(above.dims, last - 1) < m - 1, above, 0)
    rows = _eliminated(build.concatenate([build.stack([below, diagonal, above], last), b], last))
    info = b.dtype.real.finfo
    largest = build.reduce(Op.MAXIMUM, abs(build.slice_along(rows, last, 0, 3)), (last - 1, last))
    least = build.select(largest.eq(0), 1, largest) * info.eps

    def substitute(i: Node, x: Node, next_x: Node, later_x: Node, rows: Node, least: Node) -> list[Node]:
        row = take(rows, -2, i)
        pivot = _entry(row, 0)
        nudge = build.select(pivot.eq(0), 1, make(Op.SIGN, pivot)) * build.convert(least, b.dtype)
        rest = build.slice_along(row, -1, 3, row.dims[-1])
        rest = rest - _times(next_x, _entry(row, 1)) - _times(later_x, _entry(row, 2))
        found = _times(rest, 1 / build.select(abs(pivot) < least, pivot + nudge, pivot))
        return [i - 1, _with_row(x, i, found), found, next_x]

    zeros = build.full(b.shape.with_dims(b.dims[:-2] + b.dims[-1:]), 0)
    return build.loop([_count_from(m - 1), b, zeros, zeros], lambda i, *_: i >= 0, substitute, [rows, least])[1:2]


def _eliminated(rows: Node) -> Node:
    """Each row is three coefficients and then the right-hand sides. Those of the result start on the diagonal."""
    m, width = rows.dims[-2:]

    def without_first(row: Node) -> Node:
        first, coefficients, sides = (build.slice_along(row, -1, *span) for span in ((0, 1), (1, 3), (3, width)))
        return build.concatenate([coefficients, first.filled(0), sides], row.shape.rank - 1)

    def step(i: Node, rows: Node, held: Node) -> list[Node]:
        new = build.select(i < m - 1, take(rows, -2, i + 1), 0)
        swap = abs(_entry(new, 0)) > abs(_entry(held, 0))
        pivot, other = where_items(swap, new, held), where_items(swap, held, new)
        factor = build.select(_entry(pivot, 0).eq(0), 0, _entry(other, 0) / _entry(pivot, 0))
        return [i + 1, _with_row(rows, i, pivot), without_first(other - _times(pivot, factor))]

    start = [_count_from(0), rows, without_first(take(rows, -2, 0))]
    return build.loop(start, lambda i, *_: i < m, step)[1]


@handles("(cu|hip)_threefry2x32_ffi")
def _threefry(call: CustomCall, key0: Node, key1: Node, count0: Node, count1: Node) -> Results:
    if key0.dtype is not U32:
        raise ShapeError(f"expected u32 elements, not {key0.shape}")
    return threefry_2x32([key0, key1], [count0, count1])
