"""The stages of a Stockham FFT across lanes. Each radix's butterflies are one function, which all FFTs share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.library_calls import lanes
from hlow.backends.cpu.emitters.library_calls.lanes import Int, Vectors
from hlow.decompositions.planar import Planar
from hlow.indexing.rounding import prime_factors
from hlow.ir import DType
from hlow.ir.dtypes import S64
from hlow.ir.records import dataclass
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value

Complex = Planar[Value]


@dataclass(frozen=True)
class Numbers:
    """Complex numbers in memory, each imaginary part right after its real part."""

    real: Vectors

    @staticmethod
    def packed(pointer: Pointer, dtype: DType, width: int) -> Numbers:
        return Numbers(Vectors(pointer, dtype, width, 2 * width))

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

    def after(self, count: Int) -> Numbers:
        return Numbers(self.real.after(count))

    def every(self, step: Int) -> Numbers:
        return Numbers(self.real.every(step))


def radices_of(n: int) -> list[int]:
    factors = prime_factors(n)
    twos = factors.count(2)
    return [4] * (twos // 2) + factors[twos:] + [2] * (twos % 2)


def call_stage(k: Kernel, radix: int, x: Numbers, y: Numbers, roots: Numbers, rest: int, done: int, step: int) -> None:
    # The last stage's roots are all 1, but skipping them is not worth compiling a radix twice.
    is_last = rest == 1 and (radix == 2 or done % radix != 0)
    dtype, width = x.real.dtype, x.real.lanes
    name = f"fft.{dtype}x{width}.radix{radix}" + (".last" if is_last else "")
    symbol = k.unit.outline(name, lambda stage: _stage(stage, radix, dtype, width, is_last))
    sizes = [k.constant(size, S64) for size in (rest, done, step)]
    k.do(k.call_text("void", symbol, x.real.pointer, y.real.pointer, roots.real.pointer, *sizes))


def _stage(k: Kernel, radix: int, dtype: DType, width: int, is_last: bool) -> None:
    """Split each of `done` interleaved transforms, `radix * rest` long, into `radix` that are `rest` long.

    Every `step`th of the roots is one of the longer transform's.
    """
    x, y, roots = (
        Numbers.packed(Pointer.parameter(k, "noalias", readonly=readonly), dtype, each)
        for readonly, each in ((True, width), (False, width), (True, 1))
    )
    rest, done, step = (k.parameter(S64) for _ in range(3))
    for j in lanes.loop(k, 0, 1 if is_last else rest):
        for which in lanes.loop(k, 0, done):
            given = x.after(j * done).after(which).every(rest * done)
            found = y.after(j * radix * done).after(which).every(done)
            for i, z in _butterfly(k, radix, given, roots.every(step * rest)):
                is_plain = is_last or (isinstance(i, int) and i == 0)
                found[i] = z if is_plain else complex_multiply(k, z, roots[j * step * i])


def call_real_stage(k: Kernel, radix: int, x: Vectors, y: Numbers, roots: Numbers, rest: int) -> None:
    """The first stage, for real numbers and an odd radix. It leaves out the transforms that are others' conjugates."""
    dtype, width = x.dtype, x.lanes

    def emit(k: Kernel) -> None:
        x = Vectors.packed(Pointer.parameter(k, "noalias", readonly=True), dtype, width)
        y = Numbers.packed(Pointer.parameter(k, "noalias"), dtype, width)
        roots, rest = Numbers.packed(Pointer.parameter(k, "noalias", readonly=True), dtype, 1), k.parameter(S64)
        with k.loop(0, rest) as j:
            found = y.after(j * (radix // 2 + 1))
            for i, (z,) in _half_butterfly(k, radix, [x.after(j).every(rest)], roots.every(rest)):
                found[i] = z if isinstance(i, int) and i == 0 else complex_multiply(k, z, roots[j * i])

    symbol = k.unit.outline(f"fft.{dtype}x{width}.radix{radix}.real", emit)
    k.do(k.call_text("void", symbol, x.pointer, y.real.pointer, roots.real.pointer, k.constant(rest, S64)))


def complex_multiply(k: Kernel, z: Complex, w: Complex) -> Complex:
    return Planar(k.multiply_add(-z.imag, w.imag, z.real * w.real), k.multiply_add(z.real, w.imag, z.imag * w.real))


def _butterfly(k: Kernel, radix: int, x: Numbers, roots: Numbers) -> Iterator[tuple[Int, Complex]]:
    """Each element of the transform of the first `radix` numbers, with its index."""
    if radix == 2:
        return enumerate([x[0] + x[1], x[0] - x[1]])
    if radix == 4:
        a, b, c, d = x[0] + x[2], x[0] - x[2], x[1] + x[3], (x[1] - x[3]).over_i()
        return enumerate([a + c, b + d, a - c, b - d])
    return _odd_butterfly(k, radix, x, roots)


def _odd_butterfly(k: Kernel, radix: int, x: Numbers, roots: Numbers) -> Iterator[tuple[Int, Complex]]:
    """From the transforms of the real part and of the imaginary part."""
    for i, (of_real, of_imag) in _half_butterfly(k, radix, [x.real, x.imag], roots):
        if isinstance(i, int) and i == 0:
            yield 0, Planar(of_real.real, of_imag.real)
        else:
            yield i, of_real + of_imag.times_i()
            yield radix - i, of_real.conjugate() + of_imag.conjugate().times_i()


def _half_butterfly(
    k: Kernel, radix: int, sequences: Sequence[Vectors], roots: Numbers
) -> Iterator[tuple[Int, list[Complex]]]:
    """The first half of the transform of each real sequence, for an odd radix.

    Opposite elements meet conjugate roots: their sum needs only a cosine, and their difference only a sine.
    """
    dtype, width, half = sequences[0].dtype, sequences[0].lanes, radix // 2
    unrolled = radix <= tuning.FFT_LARGEST_UNROLLED_RADIX
    # A sum as the real part, and a difference as the imaginary.
    folded = [Numbers.packed(Pointer.stack(k, (radix + 1) * width * dtype.itemsize), dtype, width) for _ in sequences]
    totals = [k.variable(x[0]) for x in sequences]
    for j in lanes.loop(k, 1, half + 1, unrolled=unrolled):
        for x, pairs, total in zip(sequences, folded, totals):
            pairs[j] = Planar(x[j] + x[radix - j], x[j] - x[radix - j])
            total.set(total.get() + (x[j] + x[radix - j]))
    yield 0, [Planar(total.get(), k.constant(0, dtype, width)) for total in totals]
    for i in lanes.loop(k, 1, half + 1, unrolled=unrolled):
        sums = [Planar(k.variable(x[0]), k.variable(k.constant(-0.0, dtype, width))) for x in sequences]
        power = k.variable(k.constant(0, S64))
        for j in lanes.loop(k, 1, half + 1, unrolled=unrolled):
            if not unrolled:
                raised = power.get() + i
                power.set(k.select(raised < radix, raised, raised - radix))
            root = roots[i * j % radix if unrolled else power.get()]
            for pairs, parts in zip(folded, sums):
                for part, term, factor in zip(parts, pairs[j], root):
                    part.set(k.multiply_add(term, factor, part.get()))
        yield i, [Planar(parts.real.get(), parts.imag.get()) for parts in sums]
