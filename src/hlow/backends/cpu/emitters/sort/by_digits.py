"""Ordering words by a radix sort, lowest digit first.

For each digit, every chunk counts its words that have each value. From all of the counts, each chunk then knows
where its own words go.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.sort.ordering import Ordering, Step
from hlow.buffers.alignment import ALIGNMENT
from hlow.indexing.lines import Lines
from hlow.indexing.rounding import ceil_div
from hlow.ir.dtypes import S64
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value

_BLOCK = 16


class RadixSort(Ordering):
    name = "radix sort"

    def __init__(self, lines: Lines) -> None:
        chunks = min(tuning.RADIX_ENOUGH_CHUNKS // lines.count, lines.length // tuning.RADIX_LEAST_CHUNK)
        super().__init__(lines, _BLOCK, max(chunks, 1))
        self.table_bytes = self.chunks * _histogram_bytes()

    def passes(self, bits: range) -> int:
        return ceil_div(len(bits), tuning.RADIX_DIGIT_BITS)

    def stages(self, bits: range) -> list[list[Step]]:
        width = ceil_div(len(bits), self.passes(bits))
        prefix_sums = (tuning.RADIX_BUCKET_COST + self.chunks) * (1 << width)
        dealing = tuning.RADIX_SCATTER_COST + prefix_sums / (self.chunk * _BLOCK)
        stages = []
        for done, low in enumerate(bits[::width]):
            digit = range(low, min(low + width, bits.stop))
            stages += [[Step(partial(self._call, _count, done, digit), tuning.RADIX_HISTOGRAM_COST)]]
            stages += [[Step(partial(self._call, _deal, done, digit), dealing)]]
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


def _digit(word: Value, shift: Value, values: Value) -> Value:
    return (word >> shift) & (values - 1)


def _count(
    k: Kernel, source: Pointer, dealt: Pointer, start: Value, stop: Value,
    counts: Pointer, chunk: Value, chunks: Value, shift: Value, values: Value,
) -> None:  # fmt: skip
    own = counts.at(chunk * values, S64)
    own.zero(values * S64.itemsize)
    with k.loop(start, stop) as i:
        count = own.at(_digit(source.at(i, S64).load(S64), shift, values), S64)
        count.store(count.load(S64) + 1)


def _deal(
    k: Kernel, source: Pointer, dealt: Pointer, start: Value, stop: Value,
    counts: Pointer, chunk: Value, chunks: Value, shift: Value, values: Value,
) -> None:  # fmt: skip
    places, total = Pointer.stack(k, _histogram_bytes()), k.variable(k.constant(0, S64))
    with k.loop(0, values) as value, k.loop(0, chunks) as other:
        with k.when(other.eq(chunk)):
            places.at(value, S64).store(total.get())
        total.set(total.get() + counts.at(other * values + value, S64).load(S64))
    with k.loop(start, stop) as i:
        word = source.at(i, S64).load(S64)
        next_place = places.at(_digit(word, shift, values), S64)
        place = next_place.load(S64)
        next_place.store(place + 1)
        dealt.at(place, S64).store(word)
        dealt.at(place, S64).at(ALIGNMENT).prefetch()  # the processor cannot follow so many streams by itself
