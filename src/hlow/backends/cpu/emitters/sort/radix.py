"""LSD radix sort of words.

For each digit, every chunk makes a histogram of its words. A prefix sum over all of the histograms then tells each
chunk where to scatter its own.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.sort.algorithm import SortAlgorithm, SortStep
from hlow.buffers.alignment import ALIGNMENT
from hlow.indexing.lines import Lines
from hlow.indexing.rounding import ceil_div
from hlow.ir.dtypes import S64
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value

_BLOCK = 16  # words


class RadixSort(SortAlgorithm):
    name = "radix sort"

    def __init__(self, lines: Lines, threads: int = 1) -> None:
        chunks = min(max(tuning.RADIX_ENOUGH_CHUNKS, threads) // lines.count, lines.length // tuning.RADIX_LEAST_CHUNK)
        super().__init__(lines, _BLOCK, max(chunks, 1))
        self.table_bytes = self.chunks * _histogram_bytes()

    def passes(self, bits: range) -> int:
        return ceil_div(len(bits), tuning.RADIX_DIGIT_BITS)

    def stages(self, bits: range) -> list[list[SortStep]]:
        width = ceil_div(len(bits), self.passes(bits))
        prefix_sums = (tuning.RADIX_BUCKET_COST + self.chunks) * (1 << width)
        scattering = tuning.RADIX_SCATTER_COST + prefix_sums / (self.chunk * _BLOCK)
        stages = []
        for done, low in enumerate(bits[::width]):
            digit = range(low, min(low + width, bits.stop))
            stages += [[SortStep(partial(self._call, _histogram, done, digit), tuning.RADIX_HISTOGRAM_COST)]]
            stages += [[SortStep(partial(self._call, _scatter, done, digit), scattering)]]
        return [*stages, []]

    def _call(
        self, emit: Callable[..., None], done: int, digit: range, words: Pointer, start: Value, stop: Value
    ) -> None:
        k = words.k
        counts = words.at(2 * self.blocks * _BLOCK, S64)
        numbers = [k.constant(n, S64) for n in (self.chunks, digit.start, 1 << len(digit))]
        span = start * _BLOCK, k.min(stop * _BLOCK, self.length)
        arrays = self.array(words, done), self.array(words, done + 1)
        name = f"hlow_radix{tuning.RADIX_DIGIT_BITS}${emit.__name__.lstrip('_')}"
        k.call_outlined(name, emit, *arrays, *span, counts, start // self.chunk, *numbers)


def _histogram_bytes() -> int:
    return S64.itemsize << tuning.RADIX_DIGIT_BITS


def _digit(word: Value, shift: Value, buckets: Value) -> Value:
    return (word >> shift) & (buckets - 1)


def _histogram(
    k: Kernel, source: Pointer, scattered: Pointer, start: Value, stop: Value,
    counts: Pointer, chunk: Value, chunks: Value, shift: Value, buckets: Value,
) -> None:  # fmt: skip
    own = counts.at(chunk * buckets, S64)
    own.zero(buckets * S64.itemsize)
    with k.loop(start, stop) as i:
        count = own.at(_digit(source.at(i, S64).load(S64), shift, buckets), S64)
        count.store(count.load(S64) + 1)


def _scatter(
    k: Kernel, source: Pointer, scattered: Pointer, start: Value, stop: Value,
    counts: Pointer, chunk: Value, chunks: Value, shift: Value, buckets: Value,
) -> None:  # fmt: skip
    cursors, total = Pointer.stack(k, _histogram_bytes()), k.variable(k.constant(0, S64))
    with k.loop(0, buckets) as bucket, k.loop(0, chunks) as other:
        with k.when(other.eq(chunk)):
            cursors.at(bucket, S64).store(total.get())
        total.set(total.get() + counts.at(other * buckets + bucket, S64).load(S64))
    with k.loop(start, stop) as i:
        word = source.at(i, S64).load(S64)
        cursor = cursors.at(_digit(word, shift, buckets), S64)
        place = cursor.load(S64)
        cursor.store(place + 1)
        scattered.at(place, S64).store(word)
        scattered.at(place, S64).at(ALIGNMENT).prefetch()  # the processor cannot follow so many streams by itself
