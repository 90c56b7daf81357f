"""LSD radix sort, for long lines of plain keys: a stable counting sort on each digit, the lowest first.

A line is cut into chunks, a block to each. A pass counts each chunk's digits, scans those counts, and moves the
records. A block moves a tile at a time: it ranks the records by ballots, sorts them in shared memory, and so writes
each digit's as one run. The first pass reads the ordering, and the last writes it; the rest use two halves of scratch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hlow.backends.gpu.dialects.thread import Thread
from hlow.backends.gpu.emitters.atomics import combine_atomically
from hlow.backends.gpu.emitters.orderings import ByOrigin, Ordering
from hlow.backends.gpu.emitters.strategy import Frame, Job, Phase, Strategy, below, striding
from hlow.backends.gpu.emitters.thread_groups import ThreadGroup, choose
from hlow.backends.gpu.tuning import RADIX_ITEMS_PER_THREAD, RADIX_RECORD_WORDS
from hlow.codegen.arrays import Buffer, load_all, store_all
from hlow.codegen.associative import Values
from hlow.codegen.indices import as_index, between, counting, value_of
from hlow.indexing import Index, delinearize
from hlow.indexing.rounding import ceil_div, power_above
from hlow.ir import Op, Shape
from hlow.ir.dtypes import S32
from hlow.llvm.builder import Variables
from hlow.llvm.values import Value

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS  # and threads to a block: each keeps one digit's counts
_MOST_CHUNKS = 1024  # one block scans their counts


def suits(job: Job, ordering: Ordering) -> bool:
    least = max(job.tuning.sort_tile, job.tuning.radix_length * ordering.key_bits // 32)
    return ordering.key_bits > 0 and ordering.length > least


def strategy(job: Job, ordering: Ordering) -> Strategy:
    sort = _Passes(job, ordering if _words(ordering) <= RADIX_RECORD_WORDS else ByOrigin(ordering))
    blocks, scan_threads = job.blocks_for(math.prod(sort.grid), _DIGITS), max(_DIGITS, power_above(sort.chunks))
    count, move = Phase(sort.count, _DIGITS, blocks), Phase(sort.move, _DIGITS, blocks)
    scan = Phase(sort.scan, scan_threads, job.blocks_for(sort.scan_tiles(scan_threads), scan_threads))
    phases = [phase for n in range(sort.passes) for phase in (count.launched_with(n), scan, move.launched_with(n))]
    halves = [Shape(dtype, (min(2, sort.passes - 1), ordering.lines, ordering.length)) for dtype in sort.dtypes]
    return Strategy("radix sort", phases, [Shape(S32, (ordering.lines, _DIGITS, sort.chunks + 1)), *halves])


def _words(ordering: Ordering) -> int:
    return sum(ceil_div(dtype.itemsize, 4) for dtype in ordering.dtypes)


class _Passes:
    """The kernels' one number is the pass. Scratch has the counts, by line, digit and chunk; and then the records."""

    def __init__(self, job: Job, ordering: Ordering) -> None:
        self.ordering, self.dtypes = ordering, ordering.dtypes
        self.passes = ceil_div(ordering.key_bits, _DIGIT_BITS)
        self.bits = ceil_div(ordering.key_bits, self.passes)
        self.owned = max(1, min(RADIX_ITEMS_PER_THREAD, job.tuning.radix_words // _words(ordering)))
        self.tile = self.owned * _DIGITS
        self.tiles = ceil_div(ordering.length, self.tile)
        self.chunk_tiles = ceil_div(self.tiles, min(ceil_div(job.tuning.radix_blocks, ordering.lines), _MOST_CHUNKS))
        self.chunks = ceil_div(self.tiles, self.chunk_tiles)
        self.grid = ordering.lines, self.chunks

    def count(self, frame: Frame) -> None:
        """How often each digit occurs in each chunk."""
        k, thread = frame.k, frame.thread
        table, one = thread.shared(Shape(S32, (_DIGITS,))), k.constant(1, S32)
        with frame.tiles(math.prod(self.grid)) as number:
            line, chunk = delinearize(number, self.grid)
            table[thread.id] = k.constant(0, S32)
            thread.barrier()
            with self._tiles_of(frame, chunk) as start:
                indices = self._indices(thread, start)
                for i, record in zip(indices, self._load(frame, line, indices)):
                    with below(k, i, self.ordering.length):
                        combine_atomically(thread, table, self._digit(frame, record), Op.ADD, one)
            thread.barrier()
            frame.scratch[0][line, thread.id, chunk] = table[thread.id]

    def scan_tiles(self, threads: int) -> int:
        return self.ordering.lines * _DIGITS * power_above(self.chunks) // threads

    def scan(self, frame: Frame) -> None:
        """Replace each count by the sum of the same digit's in earlier chunks. After them comes the sum of all."""
        k, counts = frame.k, frame.scratch[0]
        group = ThreadGroup(frame.thread, power_above(self.chunks))
        with frame.tiles(self.scan_tiles(frame.thread.threads)) as tile:
            at = delinearize(tile * (frame.thread.threads // group.size) + group.number, counts.shape.dims[:2])
            own = k.variable(k.constant(0, S32))
            with below(k, group.rank, self.chunks) as chunk:
                own.set(counts[*at, chunk])
            before, total = _exclusive_sum(group, own.get())
            with below(k, group.rank, self.chunks) as chunk:
                counts[*at, chunk] = before
            with below(k, group.rank, 1):
                counts[*at, self.chunks] = total

    def move(self, frame: Frame) -> None:
        k, thread, counts = frame.k, frame.thread, frame.scratch[0]
        table = thread.shared(Shape(S32, (_DIGITS // thread.warp_size, _DIGITS)))  # by warp and digit
        shifts = thread.shared(Shape(S32, (_DIGITS,)))  # from a digit's indices in the tile to those in the line
        staged = [thread.shared(Shape(dtype, (self.tile,))) for dtype in self.dtypes]
        with frame.tiles(math.prod(self.grid)) as number:
            line, chunk = delinearize(number, self.grid)
            lesser, _ = _exclusive_sum(ThreadGroup(thread, _DIGITS), counts[line, thread.id, self.chunks])
            next_index = k.variable(lesser + counts[line, thread.id, chunk])
            with self._tiles_of(frame, chunk) as start:
                first, count = self._stage(frame, line, start, table, staged)
                shifts[thread.id] = next_index.get() - first
                next_index.set(next_index.get() + count)
                thread.barrier()
                with striding(k, thread.id, self.tile, _DIGITS) as i, below(k, start + i, self.ordering.length):
                    record = load_all(staged, i)
                    self._store(frame, line, shifts[self._digit(frame, record)] + value_of(k, i, S32), record)

    def _stage(
        self, frame: Frame, line: Index, start: Index, table: Buffer, staged: Sequence[Buffer]
    ) -> tuple[Value, Value]:
        """Sort a tile by digit, into `staged`. Gives where the thread's own digit starts there, and its count."""
        k, thread, indices = frame.k, frame.thread, self._indices(frame.thread, start)
        records, warp = self._load(frame, line, indices), thread.id // thread.warp_size
        with striding(k, thread.id % thread.warp_size, _DIGITS, thread.warp_size) as column:
            table[warp, column] = k.constant(0, S32)
        thread.warp_barrier()
        # Past the line's end, records are given the greatest digit, so that they stay last.
        greatest = k.constant((1 << self.bits) - 1, S32)
        digits = [
            choose(k, self.ordering.length - 1 - i, [value_of(k, self._digit(frame, record), S32)], [greatest])[0]
            for i, record in zip(indices, records)
        ]
        ranks = [_warp_rank(thread, table, digit, self.bits) for digit in digits]
        thread.barrier()
        first, count = _scan_table(thread, table)
        thread.barrier()
        for record, digit, rank in zip(records, digits, ranks):
            index = table[warp, as_index(digit, 0, _DIGITS - 1)] + rank
            store_all(staged, [as_index(index, 0, self.tile - 1)], record)
        return first, count

    @contextmanager
    def _tiles_of(self, frame: Frame, chunk: Index) -> Iterator[Index]:
        """Loop over the indices where a chunk's tiles start."""
        first = value_of(frame.k, chunk * self.chunk_tiles)
        with between(frame.k, first, frame.k.min(first + self.chunk_tiles, self.tiles), self.tiles) as tile:
            yield tile * self.tile

    def _indices(self, thread: Thread, start: Index) -> list[Index]:
        """Of a thread's records. A warp has one stretch of the tile, and takes it in order."""
        warp, lane = thread.id // thread.warp_size, thread.id % thread.warp_size
        return [start + (warp * self.owned + n) * thread.warp_size + lane for n in range(self.owned)]

    def _ping_pong(self, frame: Frame, number: Value) -> tuple[Sequence[Buffer], Index]:
        """The scratch arrays of records, and the half of them that a pass writes."""
        return frame.scratch[1 : 1 + len(self.dtypes)], as_index(number & 1, 0, min(1, self.passes - 2))

    def _load(self, frame: Frame, line: Index, indices: Sequence[Index]) -> list[Values]:
        """Past the line's end, its last record."""
        k, (number,) = frame.k, frame.numbers
        inside = [i.clamp(0, self.ordering.length - 1) for i in indices]
        records = [Variables(k, [k.poison(dtype) for dtype in self.dtypes]) for _ in indices]
        with k.when(number.eq(0)):
            for record, i in zip(records, inside):
                record.set(self.ordering.read(frame, line, i))
        with k.otherwise():
            for record, i in zip(records, inside if self.passes > 1 else ()):
                arrays, half = self._ping_pong(frame, number - 1)
                record.set(load_all(arrays, half, line, i))
        return [record.get() for record in records]

    def _store(self, frame: Frame, line: Index, index: Value, record: Values) -> None:
        k, (number,) = frame.k, frame.numbers
        rank = as_index(index, 0, self.ordering.length - 1)
        with k.when(number.eq(self.passes - 1)), below(k, rank, self.ordering.kept) as kept:
            self.ordering.write(frame, line, kept, record)
        if self.passes > 1:
            with k.otherwise():
                arrays, half = self._ping_pong(frame, number)
                store_all(arrays, (half, line, rank), record)

    def _digit(self, frame: Frame, record: Values) -> Index:
        (key,) = self.ordering.keys(frame, record)
        (number,) = frame.numbers
        greatest = (1 << self.bits) - 1
        return as_index((key >> (number * self.bits).cast(key.dtype)).cast(S32) & greatest, 0, greatest)


def _warp_rank(thread: Thread, table: Buffer, digit: Value, bits: int) -> Value:
    """Count each lane's digit in the warp's row of the table. Gives how often the warp has met it before this lane."""
    k, at = thread.k, (thread.id // thread.warp_size, as_index(digit, 0, _DIGITS - 1))
    alike = k.variable(k.constant(-1, thread.mask_type))
    with counting(k, 0, bits) as bit:
        is_set = (digit & (1 << value_of(k, bit, S32))).ne(0)
        votes = thread.ballot(is_set)
        alike.set(alike.get() & k.select(is_set, votes, ~votes))
    peers, lower_lanes = alike.get(), (1 << value_of(k, thread.id % thread.warp_size, thread.mask_type)) - 1
    old, ahead = table[at], k.intrinsic("ctpop", peers & lower_lanes).cast(S32)
    thread.warp_barrier()
    with k.when(ahead.eq(0)):
        table[at] = old + k.intrinsic("ctpop", peers).cast(S32)
    thread.warp_barrier()
    return old + ahead


def _scan_table(thread: Thread, table: Buffer) -> tuple[Value, Value]:
    """Turn counts into the indices where each warp's records of each digit start. Gives a digit's first, and count."""
    counts = [table[warp, thread.id] for warp in range(table.shape.dims[0])]
    total = sum(counts[1:], counts[0])
    index = first = _exclusive_sum(ThreadGroup(thread, _DIGITS), total)[0]
    for warp, count in enumerate(counts):
        table[warp, thread.id] = index
        index += count
    return first, total


def _exclusive_sum(group: ThreadGroup, count: Value) -> tuple[Value, Value]:
    """The sum of the earlier members' counts, and that of all."""
    before, (total,) = group.scan([count], lambda x, y: [x[0] + y[0]])
    return choose(group.k, group.rank - 1, before, [group.k.constant(0, S32)])[0], total
