"""Implicit QR iteration across lanes, for a tridiagonal matrix's eigenvalues and a bidiagonal one's singular values.

Shifts, tests and rotations are those of LAPACK's steqr and bdsqr, and so the accuracy and the vectors' signs are too.
All lanes work on the same last row, the *bottom*, until each has deflated it. Each has its own *top*, where its
unreduced block starts. Above that, and in a lane that is only waiting, every rotation is exactly the identity, so no
lane affects another, but for the sign of a zero, which nothing here reads. Where LAPACK would sweep upwards, a lane's
block is turned upside down instead.

`d` is the diagonal, and `e[i]` joins `d[i - 1]` to `d[i]`, with a zero at each end. The matrix has been scaled to
`norm_for`, so that no square overflows, and one that underflows is negligible. Row numbers in lanes are floats.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hlow.backends.cpu.emitters.library_calls.lanes import Int, Vectors
from hlow.backends.cpu.emitters.library_calls.matrices import Matrix, outlined, vectors_of
from hlow.ir import DType
from hlow.llvm.builder import Kernel
from hlow.llvm.values import Value

_SWEEPS_PER_ROW = 30  # at most, on average, as in LAPACK
_HEADROOM = 16  # bits, for how far a shifted first column may exceed the norm


def norm_for(dtype: DType) -> float:
    return float(2 ** (dtype.finfo.maxexp // 2 - _HEADROOM))


class Rotation(NamedTuple):
    cosine: Value
    sine: Value

    def apply(self, x: Value, y: Value) -> tuple[Value, Value]:
        k = x.kernel
        return k.multiply_add(self.sine, y, self.cosine * x), k.multiply_add(-self.sine, x, self.cosine * y)

    def where(self, mask: Value, otherwise: Rotation | None = None) -> Rotation:
        """Elsewhere it is the other, or the identity."""
        cosine, sine = otherwise or (1, 0)
        return Rotation(mask.kernel.select(mask, self.cosine, cosine), mask.kernel.select(mask, self.sine, sine))


class Basis(NamedTuple):
    """Columns that follow the rotations, each `length` real numbers."""

    columns: Matrix
    length: Value

    def column(self, j: Int) -> Vectors:
        return vectors_of(self.columns.corner(0, j))

    def rotate(self, k: Kernel, j: Int, rotation: Rotation) -> None:
        """Columns j and j + 1."""
        x, y = self.column(j), self.column(j + 1)
        with k.loop(0, self.length) as i:
            x[i], y[i] = rotation.apply(x[i], y[i])


def _least_square(dtype: DType) -> float:
    """From here up, what underflows in a sum of squares is too small to matter."""
    return float(dtype.finfo.tiny) / float(dtype.finfo.eps)


def hypotenuse(x: Value, y: Value) -> Value:
    return x.kernel.intrinsic("sqrt", x.kernel.multiply_add(x, x, y * y))


def with_sign_of(x: Value, y: Value) -> Value:
    """`y`, negated if `x` is negative."""
    return x.kernel.select(x < 0, -y, y)


def givens(f: Value, g: Value) -> tuple[Rotation, Value]:
    """The rotation that takes (f, g) to (r, 0), and r. In LAPACK: lartg."""
    k, size = f.kernel, hypotenuse(f, g)
    matters = k.multiply_add(f, f, g * g) > _least_square(f.dtype)
    rotation = Rotation(abs(f) / size, with_sign_of(f, g) / size)
    return rotation.where(matters), k.select(matters, with_sign_of(f, size), f)


class Block(NamedTuple):
    top: Value
    first: Value  # the diagonal element there
    is_graded: Value | None = None  # so steeply that a shift would cost the smallest singular value its accuracy


class Iteration:
    """What the two kinds share. A subclass finds each lane's block, and sweeps it or solves it if it is 2 x 2."""

    def __init__(self, k: Kernel, d: Matrix, e: Matrix, n: Value, bases: Sequence[Basis]) -> None:
        self.k, self.d, self.e, self.n, self.bases = k, vectors_of(d), vectors_of(e), n, bases
        self.zero = k.constant(0, d.dtype, d.lanes)
        self.roundoff = float(d.dtype.finfo.eps) / 2
        self.is_flipped = k.variable(self.zero)

    def find_block(self, bottom: Value, negligible: Value) -> Block:
        """Also zeroes what is negligible in `e`, outright or beside `d`. Doing so again changes nothing."""
        raise NotImplementedError

    def is_upside_down(self, first: Value, last: Value) -> Value:
        raise NotImplementedError

    def solve_pair(self, first: Value, between: Value, last: Value) -> tuple[Value, Value, list[Rotation]]:
        """The new diagonal, and a rotation for each basis."""
        raise NotImplementedError

    def sweep(self, block: Block, bottom: Value) -> None:
        raise NotImplementedError

    def row(self, i: Value) -> Value:
        return i.cast(self.zero.dtype).splat(self.zero.lanes)

    def run(self) -> Value:
        """Returns LAPACK's `info`: 0, or 1 where it did not converge."""
        k, zero = self.k, self.zero
        oriented, sweeps_left = k.variable(self.row(self.n)), k.variable(self.row(self.n * _SWEEPS_PER_ROW))
        floor = 2**8 * _least_square(zero.dtype) ** 0.5  # nothing beside the norm, yet `givens` can rotate it
        # Over a wide enough range of sizes, the shift underflows on its way down and sweeps achieve nothing. LAPACK
        # then fails. Here half of the sweeps are left for settling such a matrix as accurately as its norm allows.
        coarse_floor = k.max(self._largest() * self.roundoff, floor)
        with k.loop(1, self.n) as step, k.repeat() as leave_if:
            bottom, is_slow = self.n - step, sweeps_left.get() < self.row(self.n * (_SWEEPS_PER_ROW // 2))
            block = self.find_block(bottom, k.select(is_slow, coarse_floor, floor))
            span = k.select(sweeps_left.get() > 0, self.row(bottom) - block.top, 0)
            leave_if(~k.any(span > 0))
            is_new = (span > 0) & (self.row(bottom) < oriented.get())
            flips = k.select(is_new & (span > 1) & self.is_upside_down(block.first, self.d[bottom]), zero + 1, 0)
            oriented.set(k.select(is_new, block.top, oriented.get()))
            self.is_flipped.set(k.select(is_new, flips, self.is_flipped.get()))
            with k.when(k.any(flips > 0)):
                self._flip(k.select(flips > 0, block.top, -1), bottom)
            with k.otherwise():
                sweeps_left.set(sweeps_left.get() - k.min(span, 1))
                with k.when(k.any(span.eq(1))):
                    self._finish_pair(span.eq(1), bottom)
                with k.when(k.any(span > 1)):
                    self.sweep(block._replace(top=k.select(span > 1, block.top, -1)), bottom)
        return k.select(sweeps_left.get() > 0, zero, 1)

    def _largest(self) -> Value:
        k, largest = self.k, self.k.variable(self.zero)
        with k.loop(0, self.n) as i:
            largest.set(k.max(largest.get(), k.max(abs(self.d[i]), abs(self.e[i]))))
        return largest.get()

    def _flip(self, tops: Value, bottom: Value) -> None:
        k = self.k
        with k.loop(0, bottom - 1) as top, k.when(k.any(tops.eq(self.row(top)))):
            chosen = tops.eq(self.row(top))

            def swap(x: Vectors, y: Vectors) -> None:
                old, other = x[0], y[0]
                x[0], y[0] = k.select(chosen, other, old), k.select(chosen, old, other)

            with k.loop(0, (bottom - top + 1) >> 1) as j:
                swap(self.d.after(top + j), self.d.after(bottom - j))
                swap(self.e.after(top + j + 1), self.e.after(bottom - j))
                for basis in self.bases:
                    with k.loop(0, basis.length) as i:
                        swap(basis.column(top + j).after(i), basis.column(bottom - j).after(i))

    def _finish_pair(self, chosen: Value, bottom: Value) -> None:
        """LAPACK solves a pair the right way up, whichever way it has been sweeping."""
        k, d, e, is_flipped = self.k, self.d, self.e, self.is_flipped.get() > 0

        def flipped(x: Value, y: Value) -> tuple[Value, Value]:
            return k.select(is_flipped, y, x), k.select(is_flipped, x, y)

        first, last = flipped(d[bottom - 1], d[bottom])
        first, last, rotations = self.solve_pair(first, e[bottom], last)
        for row, value in zip((bottom - 1, bottom), flipped(first, last)):
            d[row] = k.select(chosen, value, d[row])
        e[bottom] = k.select(chosen, 0, e[bottom])
        for basis, (cosine, sine) in zip(self.bases, rotations):
            basis.rotate(k, bottom - 1, Rotation(cosine, k.select(is_flipped, -sine, sine)).where(chosen))


class _Tridiagonal(Iteration):
    def find_block(self, bottom: Value, negligible: Value) -> Block:
        k, d, e = self.k, self.d, self.e
        top, first = k.variable(self.zero), k.variable(d[0])
        with k.loop(1, bottom + 1) as i:
            between, here = e[i], d[i]
            splits = between * between <= k.multiply_add(
                abs(d[i - 1] * here), self.roundoff**2, negligible * negligible
            )
            e[i] = k.select(splits, 0, between)
            top.set(k.select(splits, self.row(i), top.get()))
            first.set(k.select(splits, here, first.get()))
        return Block(top.get(), first.get())

    def is_upside_down(self, first: Value, last: Value) -> Value:
        return abs(first) <= abs(last)

    def solve_pair(self, first: Value, between: Value, last: Value) -> tuple[Value, Value, list[Rotation]]:
        """The larger eigenvalue comes first. In LAPACK: laev2."""
        k, trace, difference, twice = self.k, first + last, first - last, between + between
        gap = hypotenuse(difference, twice)
        larger = (trace + with_sign_of(trace, gap)) * 0.5
        smaller = k.multiply_add(first, last, -between * between) / larger
        leg = difference + with_sign_of(difference, gap)
        size = with_sign_of(k.select(abs(leg) > abs(twice), leg, -twice), hypotenuse(leg, twice))
        cosine, sine = -twice / size, leg / size
        return larger, smaller, [Rotation(cosine, sine).where((trace < 0) ^ (difference < 0), Rotation(-sine, cosine))]

    def sweep(self, block: Block, bottom: Value) -> None:
        k, d, e = self.k, self.d, self.e
        last, between = d[bottom], e[bottom]
        half = (d[bottom - 1] - last) * 0.5
        # Less Wilkinson's shift.
        shifted = (block.first - last) + between * between / (half + with_sign_of(half, hypotenuse(half, between)))
        cosine, sine, moved, pivot = (k.variable(x) for x in (self.zero + 1, self.zero, self.zero, self.zero))
        with k.loop(0, bottom) as i:
            starts, below = block.top.eq(self.row(i)), e[i + 1]
            kept = cosine.get() * below
            rotation, size = givens(k.select(starts, shifted, pivot.get()), k.select(starts, 1, sine.get()) * below)
            e[i] = k.select(starts, 0, size)
            here = d[i] - moved.get()
            r = k.multiply_add(d[i + 1] - here, rotation.sine, rotation.cosine * (kept + kept))
            d[i] = here + rotation.sine * r
            moved.set(rotation.sine * r)
            pivot.set(k.multiply_add(rotation.cosine, r, -kept))
            cosine.set(rotation.cosine)
            sine.set(rotation.sine)
            self.bases[0].rotate(k, i, rotation)
        d[bottom], e[bottom] = d[bottom] - moved.get(), pivot.get()


@outlined
def find_eigenvalues(k: Kernel, d: Matrix, e: Matrix, n: Value, z: Matrix, length: Value, info: Matrix) -> None:
    """They are left in `d`, in no order."""
    info[0] = _Tridiagonal(k, d, e, n, [Basis(z, length)]).run()
