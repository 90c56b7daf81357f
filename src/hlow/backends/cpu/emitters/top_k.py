"""Top-k, in the total order, with ties going to the lower index. In XLA: TopKThunk.

In a long line the best so far are kept as a sorted list, and one vector comparison with its last entry turns away
almost everything. Short lines, and those that keep much of themselves, are left to the sorts.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.lines import units
from hlow.backends.cpu.emitters.sort.by_keys import KeySort
from hlow.backends.cpu.emitters.sort.by_networks import Selection
from hlow.backends.cpu.emitters.strategy import Frame, Job, Phase, Strategy
from hlow.codegen.arrays import Buffer
from hlow.codegen.elementwise import apply, order_key
from hlow.codegen.indices import as_index, counting, lane_indices, value_of
from hlow.codegen.sorting import sortable
from hlow.indexing import Index
from hlow.indexing.lines import Lines
from hlow.indexing.rounding import power_below
from hlow.ir import DType, Node, Op, Shape
from hlow.ir.dtypes import S32, S64, U64
from hlow.llvm import shuffles
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value


def strategy(job: Job, hero: Node) -> Strategy:
    top = _TopK(hero)
    n, count, dtype = top.lines.length, top.count, top.operand.dtype
    # Cycles for a line. Of elements in random order, about k (1 + log(n / k)) enter the list, and each shifts half.
    by_threshold = 0.6 * n + count * (1 + math.log(n / count)) * (60 + 4 * count / job.target.lanes(S32))
    by_sorting = 100 + 1.7 * n * math.log2(n) * (2 if dtype.bits > 32 else 1)
    may_select = dtype.bits <= 32 and n <= tuning.TOP_K_LONGEST_SELECTION
    by_selection = n + count * (0.4 * n + 20) if may_select else math.inf
    if by_threshold < min(by_sorting, by_selection):
        return top.by_threshold(by_threshold, job.threads)
    algorithm = None if by_sorting < by_selection else Selection(top.lines, job.target, count)
    return KeySort(job, top.lines, [dtype], top.keys, top.move, count, algorithm).strategy()


class _TopK:
    def __init__(self, node: Node) -> None:
        (self.operand,), self.count, self.largest = node.operands, node.attrs["k"], node.attrs["largest"]
        self.lines = Lines(self.operand.dims, len(self.operand.dims) - 1)

    def read(self, frame: Frame, line: Index, i: Index) -> Value:
        return frame.element(self.operand, self.lines.index(line, i))

    def keys(self, frame: Frame, line: Index, i: Index) -> list[Value]:
        return [sortable(self.read(frame, line, i), is_descending=self.largest)]

    def score(self, frame: Frame, line: Index, i: Index) -> Value:
        key = order_key(self.read(frame, line, i))
        key = key.cast(S32) if key.dtype.bits < 32 else key
        return key if self.largest else ~key

    def move(self, frame: Frame, line: Index, source: Index, rank: Index) -> None:
        values, indices = frame.outputs
        at = self.lines.index(line, rank)
        values[at], indices[at] = self.read(frame, line, source), value_of(frame.k, source, S32)

    def by_threshold(self, cost: float, threads: int) -> Strategy:
        """A few long lines go in parts, and then the best of all parts are ranked."""
        lines, local_bytes = self.lines, _Ranking.nbytes(self.count)
        least_part = max(tuning.TOP_K_LEAST_PART, tuning.TOP_K_PART_PER_RESULT * self.count)
        parts = min(max(tuning.TOP_K_ENOUGH_PARTS, threads) // lines.count, lines.length // least_part)
        if parts <= 1:
            return Strategy("top-k", [Phase(partial(self._top_of_line, None), lines.count, cost)], 0, local_bytes)
        candidates = Shape(S32, (lines.count, parts * self.count))
        first = Phase(partial(self._top_of_parts, candidates, parts), lines.count * parts, cost / parts)
        second = Phase(partial(self._top_of_line, candidates), lines.count, cost / parts)
        return Strategy("top-k in parts", [first, second], candidates.nbytes, local_bytes)

    def _top_of_parts(self, candidates: Shape, parts: int, frame: Frame) -> None:
        k, n, count = frame.k, self.lines.length, self.count
        for line, part in units(frame, self.lines.count, parts):
            start, stop = (value_of(k, edge * n) // parts for edge in (part, part + 1))
            best = _best(frame.local, count, n, start, stop, partial(self.score, frame, line))
            with counting(k, 0, count) as i:
                Buffer(frame.shared, candidates)[line, part * count + i] = best(i)

    def _top_of_line(self, candidates: Shape | None, frame: Frame) -> None:
        k, n, count = frame.k, self.lines.length, self.count
        contenders = candidates.dims[1] if candidates else n

        def source(line: Index, i: Index) -> Index:
            return as_index(Buffer(frame.shared, candidates)[line, i], 0, n - 1) if candidates else i

        def score(line: Index, i: Index) -> Value:
            return self.score(frame, line, source(line, i))

        start, stop = k.constant(0, S64), k.constant(contenders, S64)
        for (line,) in units(frame, self.lines.count):
            best = _best(frame.local, count, contenders, start, stop, partial(score, line))
            with counting(k, 0, count) as i:
                self.move(frame, line, source(line, as_index(best(i), 0, contenders - 1)), i)


def _best(
    scratch: Pointer, count: int, length: int, start: Value, stop: Value, score: Callable[[Index], Value]
) -> Callable[[Index], Value]:
    """Rank the elements from `start` to `stop`. Gives the index of the one at each of the first ranks."""
    k = scratch.k
    lanes = min(32, power_below(length))
    with k.loop(start, stop, lanes) as wanted:
        first = k.min(wanted, stop - lanes)  # the last vector goes back over some elements rather than past the end
        scores = score(as_index(first, 0, length - lanes) + lane_indices(lanes)[0]).splat(lanes)
        ranking = _Ranking(scratch, count, scores.dtype)
        threshold = ranking.threshold()
        is_filling = wanted < start + count  # until the list is full, all enter
        (highest,) = shuffles.reduce_lanes(
            [scores], lambda x, y: [apply(Op.MAXIMUM, *x, *y)], k.target.lanes(scores.dtype)
        )
        with k.when(k.any(highest > threshold) | is_filling):
            entering = k.select(is_filling, (1 << lanes) - 1, _as_bits(scores > threshold))
            unseen = -1 << (wanted - first)
            contenders = k.variable(entering & unseen)
            spilled = Pointer.stack(k, lanes * scores.dtype.itemsize)
            spilled.store(scores)
            with k.repeat() as leave_if:
                rest = contenders.get()
                leave_if(rest.eq(0))
                lane = k.intrinsic("cttz", rest, flags=["i1 true"])
                ranking.insert(spilled.at(lane, scores.dtype).load(scores.dtype), first + lane, first + lane - start)
                contenders.set(rest & (rest - 1))
    return lambda rank: ranking.index(value_of(k, rank))


def _as_bits(mask: Value) -> Value:
    k = mask.kernel
    bits = k.pure(U64, 1, f"bitcast {mask} to i{mask.lanes}", mask)
    return k.pure(S64, 1, f"zext i{mask.lanes} {bits.name} to i64", bits)


class _Ranking:
    """Entries in falling order of score. Each is a score and an index, and there is room for one too many."""

    def __init__(self, entries: Pointer, count: int, dtype: DType) -> None:
        self.k, self.entries, self.count, self.dtype = entries.k, entries, count, dtype

    @staticmethod
    def nbytes(count: int) -> int:
        return 2 * S64.itemsize * (count + 1)

    def _entry(self, rank: Value | int) -> Pointer:
        return self.entries.at(rank * 2, self.dtype)

    def index(self, rank: Value) -> Value:
        return self._entry(rank).at(1, self.dtype).load(S32)

    def threshold(self) -> Value:
        return self._entry(self.count - 1).load(self.dtype)

    def insert(self, score: Value, index: Value, seen: Value) -> None:
        """After all that are at least as good, of the `seen` that came before it."""
        make_room = self._shift_one_by_one if self.count <= tuning.TOP_K_SHORT_LIST else self._shift_at_once
        entry = self._entry(make_room(score, self.k.min(seen, self.count)))
        entry.store(score)
        entry.at(1, self.dtype).store(index.cast(S32))

    def _shift_one_by_one(self, score: Value, filled: Value) -> Value:
        free = self.k.variable(filled)
        with self.k.repeat() as leave_if:
            rank = free.get()
            leave_if(rank.eq(0))
            leave_if(self._entry(rank - 1).load(self.dtype) >= score)
            self._entry(rank).copy_from(self._entry(rank - 1), 2 * self.dtype.itemsize)
            free.set(rank - 1)
        return free.get()

    def _shift_at_once(self, score: Value, filled: Value) -> Value:
        """After a binary search. A select in that might become a branch, which would be mispredicted."""
        k, levels = self.k, self.count.bit_length()
        ahead = k.variable(k.constant(0, S64))
        with k.loop(0, levels) as level:
            more = k.min(ahead.get() + (power_below(self.count) >> level), filled)
            is_behind = (self._entry(k.max(more - 1, 0)).load(self.dtype) >= score).cast(S64)
            ahead.set(ahead.get() + ((more - ahead.get()) & -is_behind))
        rank = ahead.get()
        nbytes = (filled - rank) * (2 * self.dtype.itemsize)
        self._entry(rank + 1).copy_from(self._entry(rank), nbytes, may_overlap=True)
        return rank
