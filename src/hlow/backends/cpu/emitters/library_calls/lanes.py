"""Vectorisation across a batch, for the FFT and the solvers: each lane has a problem, so they read as scalar code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hlow.backends.cpu.emitters.strategy import Frame
from hlow.codegen.arrays import Buffer
from hlow.indexing.rounding import ceil_div, power_above
from hlow.ir import DType, Node
from hlow.ir.records import dataclass
from hlow.llvm import shuffles
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.target import Target
from hlow.llvm.values import Value

Int = Value | int


@dataclass(frozen=True)
class Vectors:
    """Vectors in memory, `stride` elements apart."""

    pointer: Pointer
    dtype: DType
    lanes: int
    stride: Int

    @staticmethod
    def packed(pointer: Pointer, dtype: DType, lanes: int) -> Vectors:
        return Vectors(pointer, dtype, lanes, lanes)

    def __getitem__(self, i: Int) -> Value:
        return self.after(i).pointer.load(self.dtype, self.lanes)

    def __setitem__(self, i: Int, value: Value) -> None:
        self.after(i).pointer.store(value.splat(self.lanes))

    def after(self, count: Int) -> Vectors:
        return Vectors(self.pointer.at(count * self.stride, self.dtype), self.dtype, self.lanes, self.stride)

    def every(self, step: Int) -> Vectors:
        return Vectors(self.pointer, self.dtype, self.lanes, self.stride * step)


def operand_buffers(frame: Frame, hero: Node) -> list[Buffer]:
    return [frame.inputs[frame.fusion.parameters.index(x)] for x in hero.operands]


def loop(k: Kernel, start: Int, stop: Int, *, unrolled: bool = False) -> Iterator[Int]:
    """For a Python `for`: each number in turn, if `unrolled` or there is at most one; else a loop's counter."""
    if isinstance(start, int) and isinstance(stop, int) and (unrolled or stop - start <= 1):
        yield from range(start, stop)
    else:
        with k.loop(start, stop) as i:
            yield i


def units(frame: Frame, count: int) -> Iterator[Int]:
    """This call's share of a phase's `count` units."""
    return loop(frame.k, *((0, 1) if count == 1 else (frame.begin, frame.end)))


def at_most(k: Kernel, x: Int, limit: int) -> Int:
    return k.min(x, limit) if isinstance(x, Value) else min(x, limit)


def multiply_subtract(total: Value, x: Value, y: Value) -> Value:
    return total.kernel.multiply_add(-x, y, total)


def lanes_for(count: int, dtype: DType, target: Target) -> int:
    """How many of `count` rows to take at once: a power of two."""
    return min(target.lanes(dtype), power_above(count))


def rows_of(array: Buffer, group: Int, lanes: int) -> list[Pointer]:
    """One group of items along the first axis. The last item stands in for any beyond it, and is just done again."""
    count, k = array.shape.dims[0], array.pointer.k
    length = array.shape.size // count
    if count % lanes == 0:
        first = array.pointer.at(group * (lanes * length), array.shape.dtype)
        return [first.at(lane * length, array.shape.dtype) for lane in range(lanes)]
    items = [at_most(k, group * lanes + lane, count - 1) for lane in range(lanes)]
    return [array.pointer.at(item * length, array.shape.dtype) for item in items]


def rows_to_lanes(rows: Sequence[Pointer], length: int, to: Vectors, *, unrolled: bool = False) -> None:
    """Make `to[i]` element i of every row."""
    for start, width in _tiles(to, length, unrolled):
        tile = [shuffles.widened(row.at(start, to.dtype).load(to.dtype, width), to.lanes) for row in rows]
        for i, column in enumerate(shuffles.transpose(tile)[:width]):
            to.after(start)[i] = column


def lanes_to_rows(source: Vectors, length: int, rows: Sequence[Pointer], *, unrolled: bool = False) -> None:
    """Make element i of every row `source[i]`."""
    for start, width in _tiles(source, length, unrolled):
        tile = [source.after(start)[i] for i in range(width)]
        tile += [source.pointer.k.poison(source.dtype, source.lanes)] * (source.lanes - width)
        for row, values in zip(rows, shuffles.transpose(tile)):
            row.at(start, source.dtype).store(shuffles.part(values, 0, width))


def _tiles(vectors: Vectors, length: int, unrolled: bool) -> Iterator[tuple[Int, int]]:
    """The start and width of tiles that cover a row. The last overlaps its neighbour, so that all are alike."""
    k, width = vectors.pointer.k, min(vectors.lanes, length)
    for tile in loop(k, 0, ceil_div(length, width), unrolled=unrolled):
        yield at_most(k, tile * width, length - width) if length % width else tile * width, width
