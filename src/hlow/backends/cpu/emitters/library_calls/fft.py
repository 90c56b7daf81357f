"""The FFT kernel: a mixed-radix Stockham autosort FFT of short lines, one in each lane.

A group of them is copied into scratch memory, goes back and forth between two buffers there, which leaves it in order
with no bit reversal, and is copied out. Of several axes the last goes first, and the others then work in place in the
result. `roots` are the twiddle factors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.library_calls import lanes
from hlow.backends.cpu.emitters.library_calls.fft_stages import (
    Complex,
    Numbers,
    call_real_stage,
    call_stage,
    complex_multiply,
    radices_of,
)
from hlow.backends.cpu.emitters.library_calls.fft_tables import lines_of
from hlow.backends.cpu.emitters.library_calls.lanes import Int, Vectors
from hlow.backends.cpu.emitters.strategy import Frame, Phase, Strategy
from hlow.buffers.alignment import ALIGNMENT, aligned
from hlow.codegen.arrays import Buffer
from hlow.decompositions.planar import Planar, untangled
from hlow.indexing.rounding import ceil_div
from hlow.ir import Node, Shape
from hlow.ir.dtypes import S64
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.shuffles import interleave, shuffle
from hlow.llvm.target import Target


def strategy(hero: Node, target: Target) -> Strategy:
    """A phase for each axis, but one for all those whose slab of the array stays in cache."""
    lengths, batch = hero.attrs["fft_length"], hero.attrs["batch"]
    result_bytes = sum(shape.nbytes for shape in hero.type.leaves())

    def is_slab(axis: int) -> bool:
        slabs, rows = batch * math.prod(lengths[:axis]), math.prod(lengths[axis:-1])
        fills_lanes = rows >= 4 * target.lanes(hero.operands[0].dtype)
        return fills_lanes and slabs >= tuning.FFT_ENOUGH_UNITS and 2 * result_bytes <= slabs * target.l2_bytes

    axes = range(len(lengths))
    first = next(filter(is_slab, axes[:-1]), len(lengths))
    slabs = batch * math.prod(lengths[:first])
    within = [_Transform(hero, target, axis, slabs) for axis in reversed(axes[first:])]
    across = [_Transform(hero, target, axis) for axis in reversed(axes[:first])]
    phases = [Phase(each.emit, each.units, each.unit_cost) for each in across]
    if within:
        phases.insert(0, Phase(partial(_emit_slabs, within), slabs, sum(x.units * x.unit_cost for x in within)))
    return Strategy("fft", phases, local_bytes=max(each.local_bytes for each in within + across))


def _emit_slabs(transforms: Sequence[_Transform], frame: Frame) -> None:
    for slab in lanes.units(frame, transforms[0].slabs):
        for transform in transforms:
            for unit in lanes.loop(frame.k, 0, transform.units):
                transform.emit_unit(frame, slab, unit)


class _Transform:
    """Along the middle axis of [outer, length, inner], which is one of `slabs` equal parts of the array."""

    def __init__(self, hero: Node, target: Target, axis: int, slabs: int = 1) -> None:
        self.hero, self.dtype, self.slabs = hero, hero.operands[0].dtype, slabs
        kind, lengths = hero.attrs["fft_type"], hero.attrs["fft_length"]
        self.is_in_place = axis < len(lengths) - 1
        self.kind = "FFT" if kind == "RFFT" and self.is_in_place else kind
        *earlier, self.line = lines_of(kind, lengths)[: axis + 1]
        self.length, self.n, size = self.line.length, self.line.n, self.line.size
        self.first_root = sum(line.table_length for line in earlier)
        dims = (*lengths[:-1], lengths[-1] // 2 + 1) if kind == "RFFT" else lengths
        self.outer = hero.attrs["batch"] * math.prod(dims[:axis]) // slabs
        self.inner = hero.attrs["stride"] * math.prod(dims[axis + 1 :])
        self.radices = radices_of(size)
        self.width = min(self.inner, target.lanes(self.dtype))
        if self.inner == 1:
            self.width = lanes.lanes_for(self.outer, self.dtype, target)
        vector_bytes = self.width * self.dtype.itemsize
        self.copy_bytes = aligned(2 * (size + 1) * vector_bytes) + tuning.FFT_SKEW_LINES * ALIGNMENT
        # A unit of columns is a strip of several groups, so that it takes whole cache lines from each row.
        whole = self.inner // self.width
        wanted = tuning.FFT_STRIP_BYTES // vector_bytes
        most = min(target.l2_bytes // (2 * self.copy_bytes), slabs * self.outer * whole // tuning.FFT_ENOUGH_UNITS)
        self.groups = max(1, min(wanted, most, whole))
        self.strips = ceil_div(whole, self.groups)
        self.units = ceil_div(self.outer, self.width) if self.inner == 1 else self.outer * self.strips
        transforms = 2 if self.line.is_convolution else 0.5 if self.line.is_odd_real else 1
        self.unit_cost = self.groups * transforms * 4 * size * (math.log2(size) + 2)
        self.local_bytes = (self.groups + 1 + (self.inner > self.width * whole > 0)) * self.copy_bytes

    def emit(self, frame: Frame) -> None:
        for unit in lanes.units(frame, self.units):
            self.emit_unit(frame, 0, unit)

    def emit_unit(self, frame: Frame, slab: Int, unit: Int) -> None:
        k, (*inputs, table) = frame.k, lanes.operand_buffers(frame, self.hero)
        roots = Numbers.packed(table.pointer, self.dtype, 1).after(self.first_root)
        sources, results = (
            [self.part_of(array, slab) for array in arrays]
            for arrays in (frame.outputs if self.is_in_place else inputs, frame.outputs)
        )

        def buffer(number: Int) -> Numbers:
            return Numbers.packed(frame.local.at(number * self.copy_bytes), self.dtype, self.width)

        if self.inner == 1:
            self.copy_rows(sources, unit, buffer(0), inwards=True)
            self.copy_rows(results, unit, self.transform(k, buffer(0), buffer(1), roots), inwards=False)
            return
        # After an odd number of stages, each group ends where the one before it began.
        moves = 0 if self.line.is_convolution else len(self.radices) % 2
        count = self.groups_in(k, unit % self.strips)
        for outside, inside, i in self.columns(sources, unit, count, lambda group: buffer(group + 1)):
            inside[i] = _read(outside, i, self.width)
        for group in lanes.loop(k, 0, count):
            self.transform(k, buffer(group + 1), buffer(group if moves else 0), roots)
        for outside, inside, i in self.columns(results, unit, count, lambda group: buffer(group + 1 - moves)):
            _write(outside, i, inside[i])

    def part_of(self, array: Buffer, slab: Int) -> Buffer:
        shape = Shape(self.dtype, (self.outer, array.shape.size // (self.slabs * self.outer)))
        return Buffer(array.pointer.at(slab * shape.nbytes), shape)

    def copy_rows(self, arrays: Sequence[Buffer], group: Int, x: Numbers, *, inwards: bool) -> None:
        """Between scratch memory and one array, of real numbers or of pairs, or the two parts of one."""
        shape = arrays[0].shape
        for pointer, inside in _each_part([array.pointer for array in arrays], x):
            rows = lanes.rows_of(Buffer(pointer, shape), group, self.width)
            if inwards:
                lanes.rows_to_lanes(rows, shape.dims[1], inside)
            else:
                lanes.lanes_to_rows(inside, shape.dims[1], rows)

    def groups_in(self, k: Kernel, strip: Int) -> Int:
        """Columns left over join the last strip, as a group that overlaps its neighbour and writes the same values."""
        last = ceil_div(self.inner, self.width) - (self.strips - 1) * self.groups
        if self.strips == 1 or last == self.groups:
            return last
        return k.select(k.as_value(strip, S64) < self.strips - 1, k.constant(self.groups, S64), last)

    def columns(
        self, arrays: Sequence[Buffer], unit: Int, count: Int, buffer: Callable[[Int], Numbers]
    ) -> Iterator[tuple[list[Vectors], Numbers, Int]]:
        """Loop over a strip's rows and groups. Gives a group in each array and in scratch memory, and the row."""
        k, parts = arrays[0].pointer.k, 2 // len(arrays)
        top = unit // self.strips * (self.n * self.inner * parts)
        for i in lanes.loop(k, 0, self.n):
            for group in lanes.loop(k, 0, count):
                left = lanes.at_most(
                    k, (unit % self.strips * self.groups + group) * self.width, self.inner - self.width
                )
                starts = [array.pointer.at(top, self.dtype).at(left * parts, self.dtype) for array in arrays]
                yield [Vectors(x, self.dtype, self.width * parts, self.inner * parts) for x in starts], buffer(group), i

    def transform(self, k: Kernel, x: Numbers, y: Numbers, roots: Numbers) -> Numbers:
        """Of one group in `x`. Returns whichever buffer it ends in."""
        if self.line.is_odd_real:
            return self.odd_real(k, x, y, roots) if self.kind == "RFFT" else self.inverse_odd_real(k, x, y, roots)
        if self.kind == "IRFFT":
            self.tangle(k, x, roots)
        if self.line.is_convolution:
            self.bluestein(k, lambda j, chirp: complex_multiply(k, x[j], chirp), x, y, roots)
        else:
            x, _ = self.stages(k, self.radices, x, y, roots, 1)
        if self.kind == "RFFT":
            self.untangle(k, x, roots)
        elif self.kind == "IFFT":
            self.invert(k, x)
        return x

    def stages(
        self, k: Kernel, radices: Sequence[int], x: Numbers, y: Numbers, roots: Numbers, done: int
    ) -> tuple[Numbers, Numbers]:
        """Finish `done` interleaved transforms. Returns the buffer with the result, and the other."""
        rest, order = math.prod(radices), self.line.size if self.line.is_convolution else self.length
        for radix in radices:
            call_stage(k, radix, x, y, roots, rest // radix, done, order // rest)
            x, y, rest, done = y, x, rest // radix, done * radix
        return x, y

    def bluestein(
        self, k: Kernel, chirped: Callable[[Int, Complex], Complex], x: Numbers, y: Numbers, table: Numbers
    ) -> None:
        """`chirped` gives an input times the chirp. The convolution's inverse transform is one between conjugations."""
        size, chirp = self.line.size, table.after(self.length)
        response, roots = chirp.after(self.n), chirp.after(self.n + size)
        for j in lanes.loop(k, 0, self.n):
            x[j] = chirped(j, chirp[j])
        x.after(self.n).real.pointer.zero(2 * (size - self.n) * self.width * self.dtype.itemsize)
        spectrum, spare = self.stages(k, self.radices, x, y, roots, 1)
        for j in lanes.loop(k, 0, size):
            spectrum[j] = complex_multiply(k, spectrum[j], response[j]).conjugate()
        self.stages(k, self.radices, spectrum, spare, roots, 1)  # as many stages again lead back to `x`
        for j in lanes.loop(k, 0, self.line.outputs):
            x[j] = complex_multiply(k, x[j].conjugate(), chirp[j])

    def odd_real(self, k: Kernel, x: Numbers, y: Numbers, roots: Numbers) -> Numbers:
        """The first stage splits it into `radix` transforms, of which almost half are the others' conjugates."""
        if self.line.is_convolution:
            self.bluestein(k, lambda j, chirp: chirp.map(x.parts[j].__mul__), y, x, roots)
            return y
        *radices, radix = self.radices
        kept, rest = radix // 2 + 1, self.n // radix
        call_real_stage(k, radix, x.parts, y, roots, rest)
        x, y = self.stages(k, radices, y, x, roots, kept)
        for j in lanes.loop(k, 0, self.n // 2 // radix + 1):
            found, own, mirrored = y.after(j * radix), x.after(j * kept), x.after((rest - 1 - j) * kept)
            found[0] = own[0]
            for i in lanes.loop(k, 1, kept):
                found[i], found[radix - i] = own[i], mirrored[i].conjugate()
        return y

    def inverse_odd_real(self, k: Kernel, x: Numbers, y: Numbers, roots: Numbers) -> Numbers:
        """By way of the Hartley transform, which is real both ways and its own inverse."""

        def to_hartley(spectrum: Numbers, to: Numbers, scale: float) -> Numbers:
            to.parts[0] = spectrum.real[0] * scale
            for j in lanes.loop(k, 1, self.n // 2 + 1):
                real, imag = spectrum[j].map(lambda part: part * scale)
                to.parts[j], to.parts[self.n - j] = real - imag, real + imag
            return to

        spectrum = self.odd_real(k, to_hartley(x, y, 1 / self.n), x, roots)
        return to_hartley(spectrum, y if spectrum is x else x, 1)

    def invert(self, k: Kernel, x: Numbers) -> None:
        """The inverse transform is the forward one, reversed and scaled."""
        x[self.n] = x[0]
        for j in lanes.loop(k, 0, self.n // 2 + 1):
            x[self.n - j], x[j] = (z.map(lambda part: part * (1 / self.n)) for z in (x[j], x[self.n - j]))

    def untangle(self, k: Kernel, x: Numbers, roots: Numbers) -> None:
        x[self.n] = x[0]
        for j in lanes.loop(k, 0, self.n // 2 + 1):
            z, mirror = x[j], x[self.n - j]
            x[j], x[self.n - j] = (each.map(lambda part: part * 0.5) for each in _untangled_pair(z, mirror, roots[j]))

    def tangle(self, k: Kernel, x: Numbers, roots: Numbers) -> None:
        """Leave what a forward transform takes to the real result: the pairs' transform, reversed and scaled."""
        x.imag[0] = x.imag[self.n] = k.constant(0, self.dtype)
        for j in lanes.loop(k, 0, self.n // 2 + 1):
            pair = _untangled_pair(x[j].conjugate(), x[self.n - j].conjugate(), roots[j])
            x[self.n - j], x[j] = (z.conjugate().map(lambda part: part * (1 / self.length)) for z in pair)


def _untangled_pair(z: Complex, mirror: Complex, root: Complex) -> tuple[Complex, Complex]:
    return untangled(z, mirror, root), untangled(z, mirror, root.map(lambda part: -part)).conjugate()


def _each_part(arrays: Sequence[Pointer], x: Numbers) -> Iterator[tuple[Pointer, Vectors]]:
    """An array and its place in scratch memory. Two parts share one loop, since transposing takes much code."""
    if len(arrays) == 1:
        yield arrays[0], x.parts
        return
    (real, imag), k = arrays, arrays[0].k
    with k.loop(0, 2) as part:
        array = k.here(S64, 1, f"select {part.eq(0)}, {real}, {imag}")
        yield Pointer(k.scope, array.name), x.parts.after(part).every(2)


def _read(arrays: Sequence[Vectors], i: Int, width: int) -> Complex:
    if len(arrays) == 2:
        return Planar(arrays[0][i], arrays[1][i])
    pairs = arrays[0][i]
    return Planar(*[shuffle(pairs, None, range(part, 2 * width, 2)) for part in (0, 1)])


def _write(arrays: Sequence[Vectors], i: Int, z: Complex) -> None:
    if len(arrays) == 2:
        arrays[0][i], arrays[1][i] = z
    else:
        arrays[0][i] = interleave([*z])
