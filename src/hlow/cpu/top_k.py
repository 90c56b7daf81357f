"""Top-k, in the total order, with ties going to the lower index.

In a long line the best so far are kept as a sorted list, and one vector comparison with its last entry turns away
almost everything. Short lines, and those that keep much of themselves, are left to the sorts.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from hlow.codegen import shuffles
from hlow.codegen.buffers import Buffer
from hlow.codegen.elementwise import apply, order_key
from hlow.codegen.indices import as_index, counting, lane_indices, value_of
from hlow.codegen.kernel import Kernel
from hlow.codegen.memory import Pointer
from hlow.codegen.sorting import sortable
from hlow.codegen.values import Value
from hlow.cpu.lines import units, vectors
from hlow.cpu.sort.by_keys import KeySort
from hlow.cpu.sort.by_networks import Selection
from hlow.cpu.strategy import Frame, Job, Phase, Strategy
from hlow.index import Index
from hlow.index.lines import Lines
from hlow.index.rounding import round_up
from hlow.ir import DType, Node, Op, Shape
from hlow.ir.dtypes import S32, S64, U64

_LEAST_PART = 1 << 16  # elements of a long line that are worth a thread of their own
_MOST_PARTS = 16


def strategy(job: Job) -> Strategy:
    assert job.hero is not None
    top = _TopK(job.hero, job.target.lanes(S32))
    n, count, dtype = top.lines.length, top.count, top.operand.dtype
    # Cycles for a line. Of elements in random order, about k (1 + log(n / k)) enter the list, and each shifts half.
    by_threshold = 0.6 * n + count * (1 + math.log(n / count)) * (60 + 2 * count / top.lanes)
    by_sorting = 100 + 1.7 * n * math.log2(n) * (1 + (dtype.bits > 32))
    by_selection = n + count * (0.4 * n + 20) if dtype.bits <= 32 and n <= 4096 else math.inf
    if by_threshold < min(by_sorting, by_selection):
        return top.by_threshold(by_threshold)
    ordering = None if by_sorting < by_selection else Selection(top.lines, job.target, count)
    return KeySort(job, top.lines, [dtype], top.keys, top.move, count, ordering).strategy()


class _TopK:
    def __init__(self, node: Node, lanes: int) -> None:
        (self.operand,), self.count, self.largest = node.operands, node.attrs["k"], node.attrs["largest"]
        self.lines, self.lanes = Lines(self.operand.dims, len(self.operand.dims) - 1), lanes

    def read(self, frame: Frame, line: Index, i: Index) -> Value:
        return frame.element(self.operand, self.lines.position(line, i))

    def keys(self, frame: Frame, line: Index, i: Index) -> list[Value]:
        return [sortable(self.read(frame, line, i), is_descending=self.largest)]

    def score(self, frame: Frame, line: Index, i: Index) -> Value:
        key = order_key(self.read(frame, line, i))
        key = key.cast(S32) if key.dtype.bits < 32 else key
        return key if self.largest else ~key

    def move(self, frame: Frame, line: Index, source: Index, place: Index) -> None:
        values, indices = frame.outputs
        at = self.lines.position(line, place)
        values[at], indices[at] = self.read(frame, line, source), value_of(frame.k, source, S32)

    def by_threshold(self, cost: float) -> Strategy:
        """A few long lines go in parts, and then the best of each part compete."""
        lines, local_bytes = self.lines, 2 * _Ranking.nbytes(self.count)
        parts = min(_MOST_PARTS // lines.count, lines.length // max(_LEAST_PART, 1000 * self.count))
        if parts <= 1:
            return Strategy("top-k", [Phase(partial(self._final, None), lines.count, cost)], 0, local_bytes)
        finalists = Shape(S32, (lines.count, parts * self.count))
        heats = Phase(partial(self._heats, finalists, parts), lines.count * parts, cost / parts)
        final = Phase(partial(self._final, finalists), lines.count, cost / parts)
        return Strategy("top-k in parts", [heats, final], finalists.nbytes, local_bytes)

    def _heats(self, finalists: Shape, parts: int, frame: Frame) -> None:
        k, n, count = frame.k, self.lines.length, self.count
        for line, part in units(frame, self.lines.count, parts):
            start, stop = (value_of(k, edge * n) // parts for edge in (part, part + 1))
            best = _best(frame.local, count, n, start, stop, partial(self.score, frame, line))
            for i in vectors(k, 0, count, count, self.lanes):
                Buffer(frame.shared, finalists)[line, part * count + i] = best[i]

    def _final(self, finalists: Shape | None, frame: Frame) -> None:
        k, n, count = frame.k, self.lines.length, self.count
        entrants = finalists.dims[1] if finalists else n

        def source(line: Index, i: Index) -> Index:
            return as_index(Buffer(frame.shared, finalists)[line, i], 0, n - 1) if finalists else i

        def score(line: Index, i: Index) -> Value:
            return self.score(frame, line, source(line, i))

        for (line,) in units(frame, self.lines.count):
            best = _best(
                frame.local, count, entrants, k.constant(0, S64), k.constant(entrants, S64), partial(score, line)
            )
            with counting(k, 0, count) as i:
                self.move(frame, line, source(line, as_index(best[i], 0, entrants - 1)), i)


def _best(
    scratch: Pointer, count: int, length: int, start: Value, stop: Value, score: Callable[[Index], Value]
) -> Buffer:
    """The indices of the highest scores from `start` to `stop`, best first."""
    k, lanes = scratch.k, min(32, 1 << (length.bit_length() - 1))
    best, indices = scratch.at(64), scratch.at(64 + _Ranking.nbytes(count))
    with k.loop(start, stop, lanes) as wanted:
        first = k.min(wanted, stop - lanes)  # the last vector goes back over some elements rather than past the end
        scores = score(as_index(first, 0, length - lanes) + lane_indices(lanes)[0]).spread(lanes)
        dtype, kept = scores.dtype, k.constant(count, S64)
        (highest,) = shuffles.fold([scores], lambda x, y: [apply(Op.MAXIMUM, *x, *y)], k.target.lanes(dtype))
        with k.when(k.any(highest > _Ranking(best, indices, kept, dtype).threshold()) | (wanted < start + count)):
            spilled = Pointer.stack(k, lanes * dtype.itemsize)
            spilled.store(scores)
            arguments = spilled, first, wanted - first, first - start, best, indices, kept
            k.call_subroutine(f"hlow_admit_{dtype}x{lanes}", partial(_admit, dtype, lanes), *arguments)
    return Buffer(indices, Shape(S32, (count,)))


def _admit(
    dtype: DType, lanes: int, k: Kernel,
    spilled: Pointer, first: Value, repeated: Value, seen: Value, best: Pointer, indices: Pointer, count: Value,
) -> None:  # fmt: skip
    """Rank the scores of a vector that deserve it. Its first lane is element `first`, after `seen` others."""
    ranking, scores = _Ranking(best, indices, count, dtype), spilled.load(dtype, lanes)
    pending = k.variable(-1 << repeated)
    with k.repeat() as leave_if:
        unfilled = (1 << k.min(k.max(count - seen, 0), lanes)) - 1  # the first ones all enter
        entrants = (_as_bits(scores > ranking.threshold()) | unfilled) & pending.get()
        leave_if(entrants.eq(0))
        lane = k.intrinsic("cttz", entrants, flags=["i1 true"])
        pending.set(-2 << lane)
        ranking.insert(spilled.at(lane, dtype).load(dtype), first + lane, seen + lane)


def _as_bits(mask: Value) -> Value:
    k = mask.kernel
    bits = k.pure(U64, 1, f"bitcast {mask} to i{mask.lanes}", mask)
    return k.pure(S64, 1, f"zext i{mask.lanes} {bits.name} to i64", bits)


class _Ranking:
    """Scores in falling order, and their indices. Each list has room before it, and is a whole number of vectors."""

    def __init__(self, scores: Pointer, indices: Pointer, count: Value, dtype: DType) -> None:
        self.k, self.scores, self.indices, self.count, self.dtype = scores.k, scores, indices, count, dtype

    @staticmethod
    def nbytes(count: int) -> int:
        return 64 + 8 * round_up(count, 16)

    def threshold(self) -> Value:
        return self.scores.at(self.count - 1, self.dtype).load(self.dtype)

    def insert(self, score: Value, index: Value, filled: Value) -> None:
        """Shift the lower entries along, a vector at a time from the end. Those from `filled` on are not yet set."""
        k, lanes = self.k, self.k.target.lanes(S32)
        cursor = k.variable(k.min(filled, self.count - 1) & -lanes)
        with k.repeat() as leave_if:
            at = cursor.get()
            places = at.cast(S32) + k.vector(range(lanes), S32)
            own, previous = (self.scores.at(at - shift, self.dtype).load(self.dtype, lanes) for shift in (0, 1))
            gives_way = (own < score) | (places >= filled.cast(S32))
            follows = ((previous < score) | (places > filled.cast(S32))) & (places > 0)
            for entries, new in (self.scores, score), (self.indices, index.cast(S32)):
                kept, shifted = (entries.at(at - shift, new.dtype).load(new.dtype, lanes) for shift in (0, 1))
                entries.at(at, new.dtype).store(k.select(follows, shifted, k.select(gives_way, new, kept)))
            cursor.set(at - lanes)
            leave_if(at.eq(0) | (previous.lane(0) >= score))
