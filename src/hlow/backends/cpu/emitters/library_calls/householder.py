"""Householder reflections across lanes: QR, and reductions to tridiagonal and bidiagonal form, as LAPACK makes them.

A reflection is I - tau v v'. Each `v` is left in the column that it clears, with its leading 1.
"""

from __future__ import annotations

from hlow.backends.cpu.emitters.library_calls.lanes import Int
from hlow.backends.cpu.emitters.library_calls.matrices import Matrix, Number, Sum, outlined, unit_of
from hlow.llvm.builder import Kernel
from hlow.llvm.values import Value


@outlined
def find_reflection(k: Kernel, x: Matrix, rows: Value, tau: Matrix, beta: Matrix) -> None:
    """The one whose adjoint takes a column to the real `beta`, and zeros. In LAPACK: larfg."""
    rest = k.variable(Number([x.number(0).real, *x[0].parts[1:]]).magnitude())
    with k.loop(1, rows) as i:
        rest.set(rest.get() + x[i].magnitude())
    is_needed, first = rest.get().ne(0), x[0]
    unit = unit_of(rest.get() + abs(first.real))
    alpha = first * (1 / unit)
    squares = k.variable(alpha.square())
    with k.loop(1, rows) as i:
        squares.set(squares.get() + (x[i] * (1 / unit)).square())
    norm = k.intrinsic("copysign", k.intrinsic("sqrt", squares.get()), alpha.real)
    head = Number([alpha.real + norm, *alpha.parts[1:]])
    inverse = head.conjugate() * (1 / head.square()) if x.dtype.is_complex else Number([1 / head.real])
    inverse = inverse.where(is_needed, 0)
    tau[0] = head.map(lambda part: part / norm).where(is_needed, 0)
    beta[0] = k.select(is_needed, -norm * unit, first.real)
    x[0] = 1
    with k.loop(1, rows) as i:
        x[i] = x[i] * (1 / unit) * inverse


@outlined
def reflect(k: Kernel, a: Matrix, rows: Value, columns: Value, v: Matrix, tau: Number) -> None:
    """From the left. In LAPACK: larf."""
    with k.loop(0, columns) as j:
        along = Sum(k, a[0, j])
        with k.loop(1, rows) as i:
            along.add_product(v[i].conjugate(), a[i, j])
        factor = along.get() * -tau
        with k.loop(0, rows) as i:
            a[i, j] = a[i, j].plus_product(v[i], factor)


def _clear_column(k: Kernel, a: Matrix, rows: Int, columns: Int, tau: Matrix, beta: Matrix) -> None:
    find_reflection(k, a, rows, tau, beta)
    reflect(k, a.corner(0, 1), rows, columns - 1, a, tau[0].conjugate())


def factor_qr(k: Kernel, a: Matrix, m: int, n: int, taus: Matrix, diagonal: Matrix) -> None:
    """R is left above the diagonal, and in `diagonal`. In LAPACK: geqr2."""
    with k.loop(0, min(m, n)) as j:
        _clear_column(k, a.corner(j, j), m - j, n - j, taus.corner(j), diagonal.corner(j))


def bidiagonalize(k: Kernel, a: Matrix, m: int, n: int, left: Matrix, right: Matrix, d: Matrix, e: Matrix) -> None:
    """For m >= n. `left` and `right` take the taus, and `e[j]` what is above `d[j]`. In LAPACK: gebd2."""
    with k.loop(0, n) as j:
        _clear_column(k, a.corner(j, j), m - j, n - j, left.corner(j), d.corner(j))
        with k.when(j < n - 1):
            _clear_column(k, a.corner(j, j + 1).transposed(), n - 1 - j, m - j, right.corner(j), e.corner(j + 1))


def tridiagonalize(k: Kernel, a: Matrix, n: int, taus: Matrix, d: Matrix, e: Matrix, work: Matrix) -> None:
    """From the lower triangle. `e[j]` takes what is beside `d[j - 1]` and `d[j]`. In LAPACK: sytd2 and hetd2."""
    with k.loop(0, n - 1) as j:
        d[j], v = a[j, j].real, a.corner(j + 1, j)
        find_reflection(k, v, n - 1 - j, taus.corner(j), e.corner(j + 1))
        reflect_both_sides(k, a.corner(j + 1, j + 1), n - 1 - j, v, taus[j], work)
    d[n - 1] = a[n - 1, n - 1].real


@outlined
def reflect_both_sides(k: Kernel, a: Matrix, n: Value, v: Matrix, tau: Number, w: Matrix) -> None:
    """Of a Hermitian matrix's lower triangle. That is to take v w' + w v' from it, for the right `w`."""
    with k.loop(0, n) as i:
        w[i] = 0
    along = Sum(k, a.number(0))
    with k.loop(0, n) as j:
        here = v[j]
        row = Sum(k, w[j].plus_product(here, Number([a[j, j].real])))
        with k.loop(j + 1, n) as i:
            element = a[i, j]
            w[i] = w[i].plus_product(element, here)
            row.add_product(element.conjugate(), v[i])
        w[j] = product = row.get() * tau
        along.add_product(product.conjugate(), here)
    factor = along.get() * tau * -0.5
    with k.loop(0, n) as i:
        w[i] = w[i].plus_product(v[i], factor)
    with k.loop(0, n) as j:
        minus_v, minus_w = -v[j].conjugate(), -w[j].conjugate()
        with k.loop(j, n) as i:
            a[i, j] = a[i, j].plus_product(v[i], minus_w).plus_product(w[i], minus_v)


def multiply_by_q(
    k: Kernel, c: Matrix, rows: int, columns: int, reflections: Matrix, taus: Matrix, count: int, *, is_identity: bool
) -> None:
    """If `c` is the identity, its first columns stay so until the last. In LAPACK: org2r, and otherwise orm2r."""
    with k.loop(0, count) as step:
        j = count - 1 - step
        skipped = j if is_identity else 0
        reflect(k, c.corner(j, skipped), rows - j, columns - skipped, reflections.corner(j, j), taus[j])
