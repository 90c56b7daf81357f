"""The FFT kernel: a mixed-radix Stockham autosort FFT of short lines, one in each lane.

A group of them is copied into scratch memory, goes back and forth between two buffers there, which leaves it in order
with no bit reversal, and is copied out. Each radix's butterflies are a function that all of a program's FFTs share.
`roots` are the twiddle factors.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.library_calls import lanes
from hlow.backends.cpu.emitters.library_calls.lanes import Int, Vectors
from hlow.backends.cpu.emitters.strategy import Frame, Phase, Strategy
from hlow.buffers.alignment import ALIGNMENT, aligned
from hlow.codegen.arrays import Buffer
from hlow.decompositions.planar import Planar, untangled
from hlow.indexing.rounding import ceil_div, prime_factors
from hlow.ir import DType, Node, Shape
from hlow.ir.dtypes import S64
from hlow.ir.records import dataclass
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.shuffles import shuffle
from hlow.llvm.target import Target
from hlow.llvm.values import Value

Complex = Planar[Value]


@dataclass(frozen=True)
class _Numbers:
    """Complex numbers in memory, each imaginary part right after its real part."""

    real: Vectors

    @staticmethod
    def packed(pointer: Pointer, dtype: DType, width: int) -> _Numbers:
        return _Numbers(Vectors(pointer, dtype, width, 2 * width))

    @property
    def imag(self) -> Vectors:
        real = self.real
        return Vectors(real.pointer.at(real.lanes, real.dtype), real.dtype, real.lanes, real.stride)

    @property
    def parts(self) -> Vectors:
        """Real and imaginary parts by turns."""
        return Vectors.packed(self.real.pointer, self.real.dtype, self.real.lanes)

    def __getitem__(self, i: Int) -> Complex:
        here = self.after(i)
        return Planar(here.real[0], here.imag[0])

    def __setitem__(self, i: Int, z: Complex) -> None:
        here = self.after(i)
        here.real[0], here.imag[0] = z.real, z.imag

    def after(self, count: Int) -> _Numbers:
        return _Numbers(self.real.after(count))

    def every(self, step: Int) -> _Numbers:
        return _Numbers(self.real.every(step))


def strategy(hero: Node, target: Target) -> Strategy:
    transform = _Transform(hero, target)
    cost = 4 * transform.n * (math.log2(transform.n) + 2)
    return Strategy("fft", [Phase(transform.emit, transform.groups, cost)], local_bytes=2 * transform.copy_bytes)


class _Transform:
    def __init__(self, hero: Node, target: Target) -> None:
        self.hero, self.dtype = hero, hero.operands[0].dtype
        self.kind, (self.length,) = hero.attrs["fft_type"], hero.attrs["fft_length"]
        self.outer, self.inner = hero.attrs["batch"], hero.attrs["stride"]
        self.n = self.length // 2 if self.kind.endswith("RFFT") else self.length  # real numbers are taken in pairs
        if self.inner == 1:
            self.width = lanes.lanes_for(self.outer, self.dtype, target)
            self.groups = ceil_div(self.outer, self.width)
        else:
            self.width = min(self.inner, target.lanes(self.dtype))
            self.groups = self.outer * ceil_div(self.inner, self.width)
        self.copy_bytes = (
            aligned(2 * (self.n + 1) * self.width * self.dtype.itemsize) + tuning.FFT_SKEW_LINES * ALIGNMENT
        )

    def emit(self, frame: Frame) -> None:
        k, (*inputs, table) = frame.k, lanes.operand_buffers(frame, self.hero)
        roots = _Numbers.packed(table.pointer, self.dtype, 1)
        for group in lanes.units(frame, self.groups):
            x, y = (_Numbers.packed(frame.local.at(i * self.copy_bytes), self.dtype, self.width) for i in (0, 1))
            self.copy(inputs, group, x, inwards=True)
            if self.kind == "IRFFT":
                self.tangle(k, x, roots)
            done = 1
            for radix in _radices(self.n):
                _call_stage(k, radix, x, y, roots, self.n // (done * radix), done, self.length // self.n)
                x, y = y, x
                done *= radix
            if self.kind == "RFFT":
                self.untangle(k, x, roots)
            elif self.kind == "IFFT":
                self.invert(k, x)
            self.copy(frame.outputs, group, x, inwards=False)

    def copy(self, arrays: Sequence[Buffer], group: Int, x: _Numbers, *, inwards: bool) -> None:
        """Between scratch memory and one array, of real numbers or of pairs, or the two parts of one."""
        length = arrays[0].shape.size // self.outer
        if self.inner > 1:
            self.copy_columns([self.columns(array.pointer, group, 2 // len(arrays)) for array in arrays], x, inwards)
            return
        for pointer, inside in _each_part([array.pointer for array in arrays], x):
            rows = lanes.rows_of(Buffer(pointer, Shape(self.dtype, (self.outer, length))), group, self.width)
            if inwards:
                lanes.rows_to_lanes(rows, length, inside)
            else:
                lanes.lanes_to_rows(inside, length, rows)

    def columns(self, array: Pointer, group: Int, parts: int) -> Vectors:
        """The last group across an array overlaps its neighbour, and writes the same values there."""
        across = ceil_div(self.inner, self.width)
        left = lanes.at_most(array.k, group % across * self.width, self.inner - self.width)
        start = array.at((group // across * (self.n * self.inner) + left) * parts, self.dtype)
        return Vectors(start, self.dtype, self.width * parts, self.inner * parts)

    def copy_columns(self, outside: Sequence[Vectors], x: _Numbers, inwards: bool) -> None:
        width = self.width
        for i in lanes.loop(x.real.pointer.k, 0, self.n):
            if len(outside) == 2 and inwards:
                x[i] = Planar(outside[0][i], outside[1][i])
            elif len(outside) == 2:
                outside[0][i], outside[1][i] = x.real[i], x.imag[i]
            elif inwards:
                pairs = outside[0][i]
                x[i] = Planar(*[shuffle(pairs, None, range(part, 2 * width, 2)) for part in (0, 1)])
            else:
                by_turns = [lane + part * width for lane in range(width) for part in (0, 1)]
                outside[0][i] = shuffle(x.real[i], x.imag[i], by_turns)

    def invert(self, k: Kernel, x: _Numbers) -> None:
        """The inverse transform is the forward one, reversed and scaled."""
        x[self.n] = x[0]
        for j in lanes.loop(k, 0, self.n // 2 + 1):
            x[self.n - j], x[j] = (z.map(lambda part: part * (1 / self.n)) for z in (x[j], x[self.n - j]))

    def untangle(self, k: Kernel, x: _Numbers, roots: _Numbers) -> None:
        x[self.n] = x[0]
        for j in lanes.loop(k, 0, self.n // 2 + 1):
            z, mirror = x[j], x[self.n - j]
            x[j], x[self.n - j] = (each.map(lambda part: part * 0.5) for each in _untangled_pair(z, mirror, roots[j]))

    def tangle(self, k: Kernel, x: _Numbers, roots: _Numbers) -> None:
        """Leave what a forward transform takes to the real result: the pairs' transform, reversed and scaled."""
        x.imag[0] = x.imag[self.n] = k.constant(0, self.dtype)
        for j in lanes.loop(k, 0, self.n // 2 + 1):
            pair = _untangled_pair(x[j].conjugate(), x[self.n - j].conjugate(), roots[j])
            x[self.n - j], x[j] = (z.conjugate().map(lambda part: part * (1 / self.length)) for z in pair)


def _untangled_pair(z: Complex, mirror: Complex, root: Complex) -> tuple[Complex, Complex]:
    return untangled(z, mirror, root), untangled(z, mirror, root.map(lambda part: -part)).conjugate()


def _each_part(arrays: Sequence[Pointer], x: _Numbers) -> Iterator[tuple[Pointer, Vectors]]:
    """An array and its place in scratch memory. Two parts share one loop, since transposing takes much code."""
    if len(arrays) == 1:
        yield arrays[0], x.parts
        return
    (real, imag), k = arrays, arrays[0].k
    with k.loop(0, 2) as part:
        array = k.here(S64, 1, f"select {part.eq(0)}, {real}, {imag}")
        yield Pointer(k.scope, array.name), x.parts.after(part).every(2)


def _radices(n: int) -> list[int]:
    factors = prime_factors(n)
    twos = factors.count(2)
    return [4] * (twos // 2) + factors[twos:] + [2] * (twos % 2)


def _call_stage(
    k: Kernel, radix: int, x: _Numbers, y: _Numbers, roots: _Numbers, rest: int, done: int, step: int
) -> None:
    # The last stage's roots are all 1, but skipping them is not worth compiling a radix twice.
    is_last = rest == 1 and (radix == 2 or done % radix != 0)
    dtype, width = x.real.dtype, x.real.lanes
    name = f"fft.{dtype}x{width}.radix{radix}" + (".last" if is_last else "")
    symbol = k.unit.outline(name, lambda stage: _stage(stage, radix, dtype, width, is_last))
    sizes = [k.constant(size, S64) for size in (rest, done, done * step)]
    k.do(k.call_text("void", symbol, x.real.pointer, y.real.pointer, roots.real.pointer, *sizes))


def _stage(k: Kernel, radix: int, dtype: DType, width: int, is_last: bool) -> None:
    """Split each of `done` interleaved transforms, `radix * rest` long, into `radix` that are `rest` long.

    Every `step`th of the roots is one of the longer transform's.
    """
    x, y, roots = (
        _Numbers.packed(Pointer.parameter(k, "noalias", readonly=readonly), dtype, each)
        for readonly, each in ((True, width), (False, width), (True, 1))
    )
    rest, done, step = (k.parameter(S64) for _ in range(3))
    for j in lanes.loop(k, 0, 1 if is_last else rest):
        for which in lanes.loop(k, 0, done):
            given = x.after(j * done).after(which).every(rest * done)
            found = y.after(j * radix * done).after(which).every(done)
            for i, z in _butterfly(k, radix, given, roots.every(step * rest)):
                is_plain = is_last or (isinstance(i, int) and i == 0)
                found[i] = z if is_plain else _complex_multiply(k, z, roots[j * step * i])


def _complex_multiply(k: Kernel, z: Complex, w: Complex) -> Complex:
    return Planar(k.multiply_add(-z.imag, w.imag, z.real * w.real), k.multiply_add(z.real, w.imag, z.imag * w.real))


def _butterfly(k: Kernel, radix: int, x: _Numbers, roots: _Numbers) -> Iterator[tuple[Int, Complex]]:
    """Each element of the transform of the first `radix` numbers, with its index."""
    if radix == 2:
        return enumerate([x[0] + x[1], x[0] - x[1]])
    if radix == 4:
        a, b, c, d = x[0] + x[2], x[0] - x[2], x[1] + x[3], (x[1] - x[3]).over_i()
        return enumerate([a + c, b + d, a - c, b - d])
    return _odd_butterfly(k, radix, x, roots)


def _odd_butterfly(k: Kernel, radix: int, x: _Numbers, roots: _Numbers) -> Iterator[tuple[Int, Complex]]:
    """Opposite elements meet conjugate roots: their sum needs only a cosine, and their difference only a sine."""
    dtype, width, half = x.real.dtype, x.real.lanes, radix // 2
    unrolled = radix <= tuning.FFT_LARGEST_UNROLLED_RADIX
    sums, differences = (
        _Numbers.packed(Pointer.stack(k, 2 * (half + 1) * width * dtype.itemsize), dtype, width) for _ in range(2)
    )
    total = Planar(k.variable(x[0].real), k.variable(x[0].imag))
    for j in lanes.loop(k, 1, half + 1, unrolled=unrolled):
        sums[j], differences[j] = x[j] + x[radix - j], x[j] - x[radix - j]
        total.real.set(total.real.get() + sums[j].real)
        total.imag.set(total.imag.get() + sums[j].imag)
    yield 0, Planar(total.real.get(), total.imag.get())
    for i in lanes.loop(k, 1, half + 1, unrolled=unrolled):
        zero = k.constant(-0.0, dtype, width)
        parts = [k.variable(each) for each in (x[0].real, x[0].imag, zero, zero)]
        power = k.variable(k.constant(0, S64))
        for j in lanes.loop(k, 1, half + 1, unrolled=unrolled):
            if not unrolled:
                raised = power.get() + i
                power.set(k.select(raised < radix, raised, raised - radix))
            root, s, d = roots[i * j % radix if unrolled else power.get()], sums[j], differences[j]
            for part, term, factor in zip(parts, (s.real, s.imag, d.real, d.imag), (root.real,) * 2 + (root.imag,) * 2):
                part.set(k.multiply_add(term, factor, part.get()))
        even, odd = Planar(parts[0].get(), parts[1].get()), Planar(parts[2].get(), parts[3].get()).over_i()
        yield i, even - odd
        yield radix - i, even + odd
