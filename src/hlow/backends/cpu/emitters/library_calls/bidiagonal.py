"""Singular values of upper bidiagonal matrices across lanes, by Demmel and Kahan's QR iteration. In LAPACK: bdsqr."""

from __future__ import annotations

from hlow.backends.cpu.emitters.library_calls.matrices import Matrix, outlined, vectors_of
from hlow.backends.cpu.emitters.library_calls.qr_iteration import (
    Basis,
    Block,
    Iteration,
    Rotation,
    givens,
    hypotenuse,
    with_sign_of,
)
from hlow.llvm.builder import Kernel
from hlow.llvm.values import Value


class _Bidiagonal(Iteration):
    """Its bases are the left singular vectors and the right ones. Flipping a block also transposes it."""

    @property
    def tolerance(self) -> float:
        return float(max(10, self.roundoff**-0.125) * self.roundoff)

    def find_block(self, bottom: Value, negligible: Value) -> Block:
        """`bound` estimates the least singular value of the block so far."""
        k, d, e = self.k, self.d, self.e
        e[bottom] = k.select(abs(e[bottom]) <= abs(d[bottom]) * self.tolerance, 0, e[bottom])
        top, first = k.variable(self.zero), k.variable(d[0])
        bound, least, most = (k.variable(abs(d[0])) for _ in range(3))
        with k.loop(1, bottom + 1) as i:
            between, here, before = e[i], d[i], bound.get()
            splits = abs(between) <= k.max(before * self.tolerance, negligible)
            e[i] = k.select(splits, 0, between)
            after = abs(here) * k.select(splits, 1, before / (before + abs(between)))
            bound.set(after)
            least.set(k.select(splits, after, k.min(least.get(), after)))
            most.set(k.max(k.select(splits, 0, k.max(most.get(), abs(between))), abs(here)))
            top.set(k.select(splits, self.row(i), top.get()))
            first.set(k.select(splits, here, first.get()))
        steepest = max(self.roundoff / self.tolerance, 0.01)
        return Block(top.get(), first.get(), least.get() * self.row(self.n) <= most.get() * steepest)

    def is_upside_down(self, first: Value, last: Value) -> Value:
        return abs(first) < abs(last)

    def solve_pair(self, first: Value, between: Value, last: Value) -> tuple[Value, Value, list[Rotation]]:
        """The larger singular value comes first, and either may be negative. The letters are those of lasv2."""
        k, g, swaps = self.k, between, abs(last) > abs(first)
        f, h = k.select(swaps, last, first), k.select(swaps, first, last)
        gap, m = (abs(f) - abs(h)) / abs(f), g / f
        s, r = hypotenuse(2 - gap, m), hypotenuse(gap, m)
        a = (s + r) * 0.5
        t = (m / (s + (2 - gap)) + m / (r + gap)) * (1 + a)
        size = hypotenuse(t, self.zero + 2)
        right = Rotation(2 / size, t / size)
        left = Rotation(k.multiply_add(right.sine, m, right.cosine) / a, h / f * right.sine / a)
        is_usual = abs(f) >= abs(g) * self.roundoff
        left = left.where(is_usual, Rotation(self.zero + 1, h / g))
        right = right.where(is_usual, Rotation(f / g, self.zero + 1))
        rotations = [Rotation(y.sine, y.cosine).where(swaps, x) for x, y in ((left, right), (right, left))]
        return k.select(is_usual, f * a, g), k.select(is_usual, h / a, f / g * h), rotations

    def sweep(self, block: Block, bottom: Value) -> None:
        k, d, e = self.k, self.d, self.e
        shift = self._shift(block, bottom)
        shifted = (abs(block.first) - shift) * (with_sign_of(block.first, self.zero + 1) + shift / block.first)
        shifted = k.select(shift > 0, shifted, block.first)
        pivot, bulge = k.variable(self.zero), k.variable(self.zero)
        with k.loop(0, bottom) as i:
            starts, beside = block.top.eq(self.row(i)), e[i + 1]
            right, size = givens(k.select(starts, shifted, pivot.get()), k.select(starts, beside, bulge.get()))
            e[i] = k.select(starts, 0, size)
            here, beside = right.apply(d[i], beside)
            # With no shift this is exactly 0, and then nothing cancels: small singular values keep all their digits.
            beside = k.select(abs(right.sine) > k.select(shift > 0, self.zero + 2, 0), 0, beside)
            left, d[i] = givens(here, right.sine * d[i + 1])
            beside, d[i + 1] = left.apply(beside, right.cosine * d[i + 1])
            pivot.set(beside)
            bulge.set(left.sine * e[i + 2])
            e[i + 2] *= left.cosine
            is_flipped = self.is_flipped.get() > 0
            self.bases[0].rotate(k, i, right.where(is_flipped, left))
            self.bases[1].rotate(k, i, left.where(is_flipped, right))
        e[bottom] = pivot.get()

    def _shift(self, block: Block, bottom: Value) -> Value:
        """The smaller singular value of the last pair, or 0."""
        f, g, h = abs(self.d[bottom - 1]), self.e[bottom], abs(self.d[bottom])
        shift = f * ((h + h) / (hypotenuse(f + h, g) + hypotenuse(f - h, g)))
        assert block.is_graded is not None
        return self.k.select(block.is_graded | (shift < abs(block.first) * self.roundoff**0.5), 0, shift)


@outlined
def find_singular_values(
    k: Kernel, d: Matrix, e: Matrix, n: Value, u: Matrix, u_length: Value, v: Matrix, v_length: Value, info: Matrix
) -> None:
    """They are left in `d`, in no order."""
    right = Basis(v, v_length)
    info[0] = _Bidiagonal(k, d, e, n, [Basis(u, u_length), right]).run()
    with k.loop(0, n) as j:
        value, column = d[j].real, right.column(j)
        d[j] = abs(value)
        with k.loop(0, v_length) as i:
            column[i] = with_sign_of(value, column[i])


@outlined
def rotate_to_upper(k: Kernel, diagonal: Matrix, below: Matrix, n: Value, u: Matrix, length: Value) -> None:
    """Make a lower bidiagonal matrix an upper one."""
    d, e = vectors_of(diagonal), vectors_of(below)
    with k.loop(1, n) as i:
        rotation, d[i - 1] = givens(d[i - 1], e[i])
        e[i], d[i] = rotation.sine * d[i], rotation.cosine * d[i]
        Basis(u, length).rotate(k, i - 1, rotation)
