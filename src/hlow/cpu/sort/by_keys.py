"""Sorting by keys, as words that vector networks can order.

A word holds a key above its element's index, so no two are equal and any way of sorting them is stable. Its top bits
make it a positive, normal f64, since every CPU has a vector minimum of those. Keys too long for one word take several
rounds, least significant bits first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from hlow.codegen import shuffles
from hlow.codegen.buffers import Buffer
from hlow.codegen.elementwise import order_key
from hlow.codegen.indices import as_index, value_of
from hlow.codegen.integers import unsigned
from hlow.codegen.memory import Pointer
from hlow.codegen.values import Value
from hlow.cpu.lines import Lines, units, vectors
from hlow.cpu.sort.networks import Networks, lesser
from hlow.cpu.strategy import Frame, Phase, Strategy, round_up
from hlow.index import Index
from hlow.ir import DType, Shape
from hlow.ir.dtypes import F64, PRED, S32, S64, U64
from hlow.target import Target

# Put the element that a line has at one index, at another index of the result.
Move = Callable[[Frame, Index, Index, Index], None]
# Work on the words of a line, in its scratch, from one block to another.
_Step = Callable[[Frame, Index, Pointer, Value, Value], None]

_WORD_BITS = 61
_EXPONENT = 1 << 62
_LEAST_CHUNK = 1 << 15  # words; each halving of a chunk is another phase to compile
_MOST_CHUNKS = 32  # pieces of work, of all lines together, that are enough to keep the threads busy


def index_type(length: int) -> DType:
    return S32 if length <= S32.max else S64


def sortable(key: Value, is_descending: bool) -> Value:
    """An unsigned number that rises in the wanted order."""
    key = order_key(key)
    key = key if key.dtype is PRED else unsigned(key ^ key.dtype.min)
    return ~key if is_descending else key


class KeySort:
    """`read` gives each of an element's keys, of these types, as `sortable` makes it. The first `kept` are moved."""

    def __init__(
        self,
        target: Target,
        lines: Lines,
        dtypes: Sequence[DType],
        read: Callable[[Frame, Index, Index], Sequence[Value]],
        move: Move,
        kept: int,
    ) -> None:
        self.lines, self.read, self.move, self.kept = lines, read, move, kept
        self.length = n = lines.length
        self.networks = Networks.fitting(target, n)
        self.lanes = min(target.lanes(S32), self.networks.block)
        self.blocks = -(-n // self.networks.block)
        self.index_bits = (n - 1).bit_length()
        self.key_bits = _WORD_BITS - self.index_bits
        self.widths = [32 if t.is_float and t.bits < 16 else t.bits for t in dtypes]  # see `order_key`
        self.rounds = -(-sum(self.widths) // self.key_bits)
        # Scratch: two arrays of words that merging goes between, and two of the order that earlier rounds found.
        self.words = Shape(U64, (2, self.blocks * self.networks.block))
        self.orders = Shape(index_type(n), (2, n))
        self.line_bytes = round_up(self.words.nbytes + (self.rounds > 1) * self.orders.nbytes + 8, 64)

    @property
    def passes(self) -> int:
        """How often the words go from one array to the other."""
        return (self.blocks - 1).bit_length()

    def strategy(self) -> Strategy:
        """Many or short lines go whole to a thread. Few long ones are cut into chunks, which threads then merge."""
        most = min(_MOST_CHUNKS // self.lines.count, self.length // _LEAST_CHUNK)
        shared_passes = max(most, 1).bit_length() - 1
        own_passes = self.passes - shared_passes
        stages: list[list[_Step]] = []  # each may read what any chunk's earlier stages wrote
        for number in range(self.rounds):
            stages.append([partial(self._sort_chunk, number, own_passes)])
            stages += [[partial(self._merge, level)] for level in range(own_passes, self.passes)]
            stages[-1].append(partial(self._collect, number))
        chunk = 1 << own_passes if shared_passes else self.blocks
        chunks = -(-self.blocks // chunk)
        cost = self.words.size / chunks * (own_passes + 4) * self.rounds

        def emit(steps: Sequence[_Step], frame: Frame) -> None:
            k = frame.k
            for line, which in units(frame, self.lines.count, chunks):
                scratch = frame.shared.at(value_of(k, line * self.line_bytes)) if shared_passes else frame.local
                start = value_of(k, which * chunk)
                for step in steps:
                    step(frame, line, scratch, start, k.min(start + chunk, self.blocks))

        if not shared_passes:
            steps = [step for stage in stages for step in stage]
            phase = Phase(partial(emit, steps), self.lines.count, cost, own_share=1 / (own_passes + 4))
            return Strategy("key sort", [phase], local_bytes=self.line_bytes)
        phases = [
            Phase(
                partial(emit, stage),
                self.lines.count * chunks,
                cost,
                own_share=0 if 0 < i % (shared_passes + 1) < shared_passes else 0.5 / (own_passes + 4),
            )
            for i, stage in enumerate(stages)
        ]
        return Strategy("key sort in chunks", phases, shared_bytes=self.lines.count * self.line_bytes)

    def _sort_chunk(
        self, number: int, passes: int, frame: Frame, line: Index, scratch: Pointer, start: Value, stop: Value
    ) -> None:
        k, block, words = frame.k, self.networks.block, Buffer(scratch, self.words)
        if self.length % block:
            with k.when(stop.eq(self.blocks)):
                scratch.at((self.blocks - 1) * block, F64).store(k.constant(np.inf, F64, block))
        for i in vectors(k, start * block, stop * block, self.length, self.lanes):
            keys = self.read(frame, line, self._element_at(number, scratch, i))
            words[0, i] = self._key_field(number, keys) | value_of(k, i, U64) | _EXPONENT
        self._sort_words(passes, frame, line, scratch, start, stop)

    def _sort_words(self, passes: int, frame: Frame, line: Index, scratch: Pointer, start: Value, stop: Value) -> None:
        self.networks.sort_blocks(scratch, start, stop)
        if passes:
            with frame.k.loop(0, passes) as level:
                self._merge(level, frame, line, scratch, start, stop)

    def _merge(self, level: Value | int, frame: Frame, _: Index, scratch: Pointer, start: Value, stop: Value) -> None:
        source, merged = (scratch.at((side & 1) * self.words.dims[1], U64) for side in (level, level + 1))
        self.networks.merge(source, merged, frame.k.as_value(1 << level, S64), self.blocks, start, stop)

    def _collect(self, number: int, frame: Frame, line: Index, scratch: Pointer, start: Value, stop: Value) -> None:
        block, is_last = self.networks.block, number == self.rounds - 1
        for i in vectors(frame.k, start * block, stop * block, self.kept if is_last else self.length, self.lanes):
            index = Buffer(scratch, self.words)[self.passes % 2, i].cast(self.orders.dtype) & (
                (1 << self.index_bits) - 1
            )
            source = self._element_at(number, scratch, as_index(index, 0, self.length - 1))
            if is_last:
                self.move(frame, line, source, i)
            else:
                self._orders(scratch)[number % 2, i] = value_of(frame.k, source, self.orders.dtype)

    def _orders(self, scratch: Pointer) -> Buffer:
        return Buffer(scratch.at(self.words.nbytes), self.orders)

    def _element_at(self, number: int, scratch: Pointer, i: Index) -> Index:
        """Which element the rounds before this one have left at an index."""
        return as_index(self._orders(scratch)[(number - 1) % 2, i], 0, self.length - 1) if number else i

    def _key_field(self, number: int, keys: Sequence[Value]) -> Value:
        """A round's share of the keys' bits, where they go in a word."""
        field, place = keys[0].kernel.constant(0, U64), -number * self.key_bits
        for key, width in zip(reversed(keys), reversed(self.widths)):
            if -width < place < self.key_bits:
                field |= (key.cast(U64) >> max(-place, 0)) << (max(place, 0) + self.index_bits)
            place += width
        return field & ((1 << _WORD_BITS) - 1)


class KeySelection(KeySort):
    """For the first few of a short line, whose keys fit in one word: a pass with no branches finds each in turn."""

    @property
    def passes(self) -> int:
        return 1

    def _sort_words(self, passes: int, frame: Frame, line: Index, scratch: Pointer, start: Value, stop: Value) -> None:
        assert self.rounds == 1
        k, block, size = frame.k, self.networks.block, self.words.dims[1]
        found = k.variable(k.constant(0, F64))
        with k.loop(0, self.kept) as place:
            previous, least = found.get(), k.variable(k.constant(np.inf, F64, block))
            with k.loop(0, size, block) as i:
                words = scratch.at(i, F64).load(F64, block)
                least.set(lesser(k.select(words > previous, words, np.inf), least.get()))
            (word,) = shuffles.fold([least.get()], lambda x, y: [lesser(*x, *y)])
            found.set(word)
            scratch.at(place + size, F64).store(word)
