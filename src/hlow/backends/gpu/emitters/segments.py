"""Deterministic scatter: updates are sorted by destination, and one thread applies each segment in order.

A scatter may not reassociate, so a crowded destination is still one thread's work. That thread loads several updates
ahead, and waits only for the combiner.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from hlow.backends.gpu.emitters.coalescing import widest_lanes
from hlow.backends.gpu.emitters.orderings import Ordering, key_type
from hlow.backends.gpu.emitters.sort import ordered
from hlow.backends.gpu.emitters.strategy import Frame, Job, Phase, Strategy, grid_stride, row_length
from hlow.backends.gpu.emitters.updates import Updates, load_outputs, store_outputs
from hlow.backends.gpu.tuning import SEGMENT_PREFETCH
from hlow.codegen.arrays import Buffer, load_all, store_all
from hlow.codegen.associative import Values
from hlow.codegen.indices import as_index, between, lane_indices, value_of
from hlow.indexing import ZERO, Index, delinearize
from hlow.ir import Shape
from hlow.ir.dtypes import S32
from hlow.llvm.builder import Variables
from hlow.llvm.values import Value


def strategy(job: Job, updates: Updates) -> Strategy:
    segments = _Segments(job, updates)
    sort = ordered(job, segments)
    # A thread to each destination keeps them all busy, unless most destinations get nothing.
    if 2 * segments.dropped_key <= updates.length:
        last = segments.phase(segments.dropped_key, segments.apply_by_key)
    else:
        last = segments.phase(updates.length, segments.apply_by_rank)
    return Strategy("scatter by sorted segments", [*sort.phases, last], [*sort.scratch, *segments.scratch])


class _Segments(Ordering):
    """A record is a destination, and then the update itself or, if that has several columns, its number."""

    def __init__(self, job: Job, updates: Updates) -> None:
        self.job, self.updates = job, updates
        self.lines, self.length, self.kept = updates.lines, updates.length, updates.length
        varying = updates.attrs["scatter_dims_to_operand_dims"] + updates.attrs["input_batching_dims"]
        self.unit = math.prod(updates.dims[max(varying, default=-1) + 1 :])  # elements from one key to the next
        self.dropped_key = math.prod(updates.dims) // self.unit  # the key of an update that is dropped
        self.key_bits = self.dropped_key.bit_length()
        self.key_dtypes, self.update_dtypes = [key_type(self.key_bits)], [x.dtype for x in updates.updates]
        self.dtypes = self.key_dtypes + (self.update_dtypes if updates.width == 1 else [S32])
        self.lanes = widest_lanes(job, row_length(updates.separate))
        self.scratch = [Shape(dtype, (self.lines, self.length)) for dtype in self.dtypes]

    def _records(self, frame: Frame) -> Sequence[Buffer]:
        """The scratch ahead of these is the sort's."""
        return frame.scratch[-len(self.scratch) :]

    def read(self, frame: Frame, line: Index, i: Index) -> Values:
        k, update = frame.k, self.updates.at(frame, line, i, ZERO)
        key = k.select(update.is_inside, value_of(k, update.offset // self.unit).cast(self.dtypes[0]), self.dropped_key)
        return [key, *(self.updates.values(frame, update) if self.updates.width == 1 else [value_of(k, i, S32)])]

    def write(self, frame: Frame, line: Index, rank: Index, record: Values) -> None:
        store_all(self._records(frame), (line, rank), record)

    def phase(self, count: int, emit: Callable[[Frame, Index, Index, Index], None]) -> Phase:
        """A launch that calls `emit` on each line, each number below `count`, and each run of columns."""
        grid = self.lines, count, self.updates.width // self.lanes

        def emit_item(frame: Frame, number: Index) -> None:
            line, i, run = delinearize(number, grid)
            emit(frame, line, i, run * self.lanes + lane_indices(self.lanes)[0])

        return grid_stride(self.job, math.prod(grid), emit_item)

    def _key(self, frame: Frame, line: Index, rank: Index) -> Value:
        return self._records(frame)[0][line, rank.clamp(0, self.length - 1)]

    def _update(self, frame: Frame, line: Index, rank: Index, column: Index) -> Values:
        carried = load_all(self._records(frame)[1:], line, rank)
        if self.updates.width == 1:
            return carried
        number = as_index(carried[0], 0, self.length - 1)
        return self.updates.values(frame, self.updates.at(frame, line, number, column))

    def apply_by_key(self, frame: Frame, line: Index, key: Index, column: Index) -> None:
        wanted = value_of(frame.k, key).cast(self.dtypes[0])
        start, stop = (self._count_below(frame, line, x) for x in (wanted, wanted + 1))
        with frame.k.when(start < stop):
            self._apply(frame, line, key, column, start, stop)

    def apply_by_rank(self, frame: Frame, line: Index, rank: Index, column: Index) -> None:
        """Only the thread at the start of a segment has work."""
        k, key, start = frame.k, self._key(frame, line, rank), value_of(frame.k, rank)
        with k.when(key.ne(self.dropped_key) & (start.eq(0) | self._key(frame, line, rank - 1).ne(key))):
            stop = k.variable(start + 1)
            with k.when(self._key(frame, line, rank + 1).eq(key)):
                stop.set(self._count_below(frame, line, key + 1))
            self._apply(frame, line, as_index(key, 0, self.dropped_key - 1), column, start, stop.get())

    def _count_below(self, frame: Frame, line: Index, key: Value) -> Value:
        """By binary search."""
        k, bits = frame.k, self.length.bit_length()
        count = k.variable(k.constant(0, k.index_type))
        with k.loop(0, bits) as i:
            more = k.min(count.get() + ((1 << (bits - 1)) >> i), self.length)
            is_below = self._key(frame, line, as_index(more, 1, self.length) - 1) < key
            count.set(k.select(is_below, more, count.get()))
        return count.get()

    def _apply(self, frame: Frame, line: Index, key: Index, column: Index, start: Value, stop: Value) -> None:
        k, combiner = frame.k, self.updates.combiner
        offset = key * self.unit + self.updates.column_offset(column)
        totals = Variables(k, load_outputs(frame, offset), self.lanes)

        def take(ranks: Sequence[Index]) -> None:
            for update in [self._update(frame, line, rank, column) for rank in ranks]:
                totals.set(self.updates.combine(frame, totals.get(), update))

        old = combiner.parameters[: len(self.update_dtypes)]
        ahead = SEGMENT_PREFETCH // self.lanes
        if not any(combiner.users[x] or x is combiner.root for x in old):
            start = stop - 1  # only the last update shows
        elif 1 < ahead <= self.length:
            with k.loop(start, stop - (ahead - 1), ahead) as first:
                take([as_index(first, 0, self.length - ahead) + i for i in range(ahead)])
            start = stop - (stop - start) % ahead
        with between(k, start, stop, self.length) as rank:
            take([rank])
        store_outputs(frame, offset, totals.get())
