"""Sorting by keys, as 64-bit words.

A word holds a key above its element's index, so no two are equal and any way of sorting them is stable. Its top bits
make it a positive, normal f64, since every CPU has a vector minimum of those. Keys too long for one word take several
rounds, least significant bits first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.lines import units, vectors
from hlow.backends.cpu.emitters.sort.algorithm import SortAlgorithm
from hlow.backends.cpu.emitters.sort.by_networks import MergeSort
from hlow.backends.cpu.emitters.sort.radix import RadixSort
from hlow.backends.cpu.emitters.strategy import Frame, Job, Phase, Strategy
from hlow.buffers.alignment import aligned
from hlow.codegen.arrays import Buffer
from hlow.codegen.indices import as_index, value_of
from hlow.codegen.sorting import sortable_bits
from hlow.indexing import Index
from hlow.indexing.lines import Lines
from hlow.ir import DType, Shape
from hlow.ir.dtypes import F64, S32, S64, U64
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value

# Each key of the element that a line has at an index, as `sortable` makes it.
Read = Callable[[Frame, Index, Index], Sequence[Value]]
# Put the element that a line has at one index, at another index of the result.
Move = Callable[[Frame, Index, Index, Index], None]

_WORD_BITS = 61
_EXPONENT = 1 << 62


def index_type(length: int) -> DType:
    return S32 if length <= S32.max else S64


class KeySort:
    """Moves the first `kept` elements of each line, by keys of these types. The cheapest algorithm is the default."""

    def __init__(
        self, job: Job, lines: Lines, dtypes: Sequence[DType], read: Read, move: Move, kept: int,
        algorithm: SortAlgorithm | None = None,
    ) -> None:  # fmt: skip
        self.job, self.lines, self.read, self.move, self.kept = job, lines, read, move, kept
        self.widths = [sortable_bits(dtype) for dtype in dtypes]
        self.index_bits = (lines.length - 1).bit_length()
        self.key_bits = _WORD_BITS - self.index_bits
        total = sum(self.widths)
        # For each round, the bits of a word that hold its share of the keys.
        self.rounds = [range(self.index_bits, _WORD_BITS)[: total - done] for done in range(0, total, self.key_bits)]
        self.algorithm = algorithm or min(MergeSort(lines, job.target), RadixSort(lines, job.threads), key=self._cost)
        self.stages = [self.algorithm.stages(bits) for bits in self.rounds]
        self.lanes = min(job.target.lanes(S32), self.algorithm.block)
        # Scratch: two arrays of words, the algorithm's tables, and two arrays of the order that earlier rounds found.
        self.words = Shape(U64, (2, self.algorithm.blocks * self.algorithm.block))
        self.orders = Shape(index_type(lines.length), (2, lines.length))
        self.orders_offset = self.words.nbytes + self.algorithm.table_bytes
        orders_bytes = self.orders.nbytes if len(self.rounds) > 1 else 0
        self.line_bytes = aligned(self.orders_offset + orders_bytes + U64.itemsize)

    def _cost(self, algorithm: SortAlgorithm) -> float:
        steps = [step for bits in self.rounds for stage in algorithm.stages(bits) for step in stage]
        return sum(step.cost for step in steps) / algorithm.chunks

    def strategy(self) -> Strategy:
        name = self.algorithm.name
        stages = [(n, i) for n, every in enumerate(self.stages) for i in range(len(every))]
        if self.algorithm.chunks == 1:
            return Strategy(name, [self._phase(stages)], local_bytes=self.line_bytes)
        phases = [self._phase([stage]) for stage in stages]
        return Strategy(f"{name} in chunks", phases, shared_bytes=self.lines.count * self.line_bytes)

    def _phase(self, stages: Sequence[tuple[int, int]]) -> Phase:
        """A unit is a chunk. Each stage is named by its round and its place in that."""
        algorithm, cost, own_cost = self.algorithm, 0.0, 0.0
        fused = 1 + sum(node.op.row.cost for node in self.job.fusion.nodes)
        for number, i in stages:
            every = self.stages[number]
            ends = tuning.SORT_WORD_COST * [0, len(every) - 1].count(i)  # making the words, and collecting them
            cost += ends + sum(step.cost for step in every[i])
            own_cost += ends * tuning.SORT_WORD_SHARE * fused + sum(step.own_cost for step in every[i])
        units, words = self.lines.count * algorithm.chunks, algorithm.chunk * algorithm.block
        return Phase(partial(self._emit, stages), units, words * cost, own_share=own_cost / cost)

    def _emit(self, stages: Sequence[tuple[int, int]], frame: Frame) -> None:
        k, algorithm = frame.k, self.algorithm
        for line, which in units(frame, self.lines.count, algorithm.chunks):
            scratch = frame.shared.at(value_of(k, line * self.line_bytes)) if algorithm.chunks > 1 else frame.local
            start = value_of(k, which * algorithm.chunk)
            stop = k.min(start + algorithm.chunk, algorithm.blocks)
            for number, i in stages:
                every = self.stages[number]
                if i == 0:
                    self._make_words(number, frame, line, scratch, start, stop)
                for step in every[i]:
                    step.emit(scratch, start, stop)
                if i == len(every) - 1:
                    self._collect(number, frame, line, scratch, start, stop)

    def _make_words(self, number: int, frame: Frame, line: Index, scratch: Pointer, start: Value, stop: Value) -> None:
        k, block, blocks = frame.k, self.algorithm.block, self.algorithm.blocks
        if self.lines.length % block:
            with k.when(stop.eq(blocks)):
                scratch.at((blocks - 1) * block, F64).store(k.constant(np.inf, F64, block))
        for i in vectors(k, start * block, stop * block, self.lines.length, self.lanes):
            keys = self.read(frame, line, self._element_at(number, scratch, i))
            Buffer(scratch, self.words)[0, i] = self._key_field(number, keys) | value_of(k, i, U64) | _EXPONENT

    def _collect(self, number: int, frame: Frame, line: Index, scratch: Pointer, start: Value, stop: Value) -> None:
        block, length = self.algorithm.block, self.lines.length
        is_last = number == len(self.rounds) - 1
        side = self.algorithm.passes(self.rounds[number]) % 2
        for i in vectors(frame.k, start * block, stop * block, self.kept if is_last else length, self.lanes):
            index = Buffer(scratch, self.words)[side, i].cast(self.orders.dtype) & ((1 << self.index_bits) - 1)
            source = self._element_at(number, scratch, as_index(index, 0, length - 1))
            if is_last:
                self.move(frame, line, source, i)
            else:
                self._orders(scratch)[number % 2, i] = value_of(frame.k, source, self.orders.dtype)

    def _orders(self, scratch: Pointer) -> Buffer:
        return Buffer(scratch.at(self.orders_offset), self.orders)

    def _element_at(self, number: int, scratch: Pointer, i: Index) -> Index:
        """Which element the rounds before this one have left at an index."""
        return as_index(self._orders(scratch)[(number - 1) % 2, i], 0, self.lines.length - 1) if number else i

    def _key_field(self, number: int, keys: Sequence[Value]) -> Value:
        """A round's share of the keys' bits, where they go in a word."""
        field = keys[0].kernel.constant(0, U64)
        place = -number * self.key_bits  # of the next key's lowest bit, within this round's
        for key, width in zip(reversed(keys), reversed(self.widths)):
            if -width < place < self.key_bits:
                field |= (key.cast(U64) >> max(-place, 0)) << (max(place, 0) + self.index_bits)
            place += width
        return field & ((1 << _WORD_BITS) - 1)
