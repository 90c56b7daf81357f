"""Expanders for small real Cholesky, LU and triangular solves: unrolled into plain ops, which fuse across the batch.

Each takes and gives its library call's own arrays, so a matrix is [batch, columns, rows].
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from hlow.backends.gpu.tuning import UNROLLED_SOLVER_SIZE
from hlow.ir import Node, Op, Shape, build, make
from hlow.ir.dtypes import S32
from hlow.ir.library_calls import LibraryCall
from hlow.ir.slices import take


def expand(node: Node) -> Node | None:
    """A LIBRARY_CALL as plain ops, if it is one of these."""
    if node.attrs["name"] not in _SOLVERS:
        return None
    call = LibraryCall.of(node)
    if call.dtype.is_complex or max(node.operands[0].dims[1:]) > UNROLLED_SOLVER_SIZE:
        return None
    return build.tuple_of(_SOLVERS[call.name](call, *node.operands))


def _over(x: Node, like: Node, *axes: int) -> Node:
    """`x` broadcast to the sizes of `like`, keeping the batch and `axes`."""
    return build.broadcast(x, like.dims, (0, *axes))


def _first_failure(failures: list[Node]) -> Node:
    info = build.full(Shape(S32, failures[0].dims), 0)
    for j, failed in reversed(list(enumerate(failures))):
        info = build.select(failed, info.filled(j + 1), info)
    return info


def _cholesky(call: LibraryCall, a: Node) -> list[Node]:
    column, row, failures = build.iota(a.dims, 1), build.iota(a.dims, 2), []
    for j in range(a.dims[1]):
        here = take(a, 1, j)
        failures.append(~(take(here, 1, j) > 0))
        here /= _over(make(Op.SQRT, take(here, 1, j)), here)
        new = build.select(column.eq(j), _over(here, a, 2), a - _over(here, a, 2) * _over(here, a, 1))
        a = build.select((column >= j) & (row >= column), new, a)
    return [a, _first_failure(failures)]


def _lu(call: LibraryCall, a: Node) -> list[Node]:
    column, row, pivots, failures = build.iota(a.dims, 1), build.iota(a.dims, 2), [], []
    for j in range(min(a.dims[1:])):
        old = best = take(a, 2, j)
        pivot_row = build.full(Shape(S32, a.dims[:1]), j)
        for i in range(j + 1, a.dims[2]):
            is_larger = abs(take(take(a, 2, i), 1, j)) > abs(take(best, 1, j))
            pivot_row = build.select(is_larger, i, pivot_row)
            best = build.select(_over(is_larger, best), take(a, 2, i), best)
        a = build.select(row.eq(j), _over(best, a, 1), build.select(row.eq(_over(pivot_row, a)), _over(old, a, 1), a))
        pivot, here = take(best, 1, j), take(a, 1, j)
        factors = _over(here / _over(build.select(pivot.eq(0), 1, pivot), here), a, 2)
        a = build.select(
            (row > j) & (column >= j), build.select(column.eq(j), factors, a - factors * _over(best, a, 1)), a
        )
        pivots.append(pivot_row + 1)
        failures.append(pivot.eq(0))
    return [a, build.stack(pivots, 1), _first_failure(failures)]


def _triangular_solve(call: LibraryCall, a: Node, b: Node) -> list[Node]:
    left, lower, transpose, unit = (name in call.options for name in ("left", "lower", "transpose", "unit"))
    axis = 2 if left else 1  # along which the unknowns lie
    # Seen so, equation i has the coefficients a[:, i, :].
    flipped = left != transpose
    a = build.transpose(a, (0, 2, 1)) if flipped else a
    found: dict[int, Node] = {}
    is_forward = lower == flipped  # forward or back substitution
    for i in range(a.dims[1]) if is_forward else reversed(range(a.dims[1])):
        equation, x = take(a, 1, i), take(b, axis, i)
        for j, known in found.items():
            x -= known * _over(take(equation, 1, j), x)
        found[i] = x if unit else x / _over(take(equation, 1, i), x)
    return [build.stack([found[i] for i in sorted(found)], axis)]


_SOLVERS: Mapping[str, Callable[..., list[Node]]] = {
    "cholesky": _cholesky,
    "lu": _lu,
    "triangular_solve": _triangular_solve,
}
