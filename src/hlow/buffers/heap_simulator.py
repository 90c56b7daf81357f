"""The heap simulator: scratch slices get offsets in one arena, best-fit, in order of birth. In XLA: HeapSimulator."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from itertools import count

from hlow.buffers.alignment import aligned
from hlow.buffers.thunks import For, Slice, Space, Thunk, While, sequences_in, slices_of


def lay_out_scratch(thunks: list[Thunk]) -> int:
    """Give every scratch slice its offset, and return the arena's size."""
    born: dict[int, list[Slice]] = defaultdict(list)
    dying: dict[int, list[Slice]] = defaultdict(list)
    for each, (first, last) in _Liveness(thunks).ranges.items():
        born[first].append(each)
        dying[last].append(each)
    arena = _BestFitHeap()
    for time in sorted(born.keys() | dying.keys()):
        for each in born[time]:
            each.offset = arena.allocate(aligned(each.nbytes))
        for each in dying[time]:
            arena.free(each.offset, aligned(each.nbytes))
    return arena.size


class _Liveness:
    """The first and last times at which each scratch slice is needed."""

    def __init__(self, thunks: list[Thunk]) -> None:
        self.ranges: dict[Slice, tuple[int, int]] = {}
        self.clock = count()
        self.visit(thunks)

    def touch(self, slices: list[Slice]) -> None:
        now = next(self.clock)
        for each in slices:
            if each.space is Space.SCRATCH and each.nbytes:
                self.ranges[each] = self.ranges.get(each, (now, now))[0], now

    def visit(self, sequence: list[Thunk]) -> set[Slice]:
        return set[Slice]().union(*map(self.visit_thunk, sequence))

    def visit_thunk(self, thunk: Thunk) -> set[Slice]:
        """Touch its slices in the order that a run does, and return them all."""
        own = slices_of(thunk)
        if isinstance(thunk, While):
            start, inner = next(self.clock), self.visit(thunk.condition)
            self.touch(own)  # the predicate is read once the whole condition has run, side effects and all
            inner |= self.visit(thunk.body)
        else:
            self.touch(own)
            start, inner = next(self.clock), set[Slice]().union(*map(self.visit, sequences_in(thunk)))
        if isinstance(thunk, While | For):
            # What a loop is given from outside must last until its final trip.
            self.touch([each for each in inner if each in self.ranges and self.ranges[each][0] < start])
        return inner.union(own)


class _BestFitHeap:
    def __init__(self) -> None:
        self.size = 0
        self.holes: list[tuple[int, int]] = []  # the free list: (size, start), in order
        self.end_of: dict[int, int] = {}  # each hole, by its start
        self.start_of: dict[int, int] = {}  # and by its end

    def allocate(self, nbytes: int) -> int:
        """The smallest hole that fits; else the end, with any hole that reaches it."""
        fitting = bisect_left(self.holes, (nbytes, 0))
        start = self.holes[fitting][1] if fitting < len(self.holes) else self.start_of.get(self.size, self.size)
        if start in self.end_of and (end := self.close(start)) > start + nbytes:
            self.open(start + nbytes, end)
        self.size = max(self.size, start + nbytes)
        return start

    def free(self, start: int, nbytes: int) -> None:
        end = start + nbytes
        if end in self.end_of:
            end = self.close(end)
        if start in self.start_of:
            start = self.start_of[start]
            self.close(start)
        self.open(start, end)

    def open(self, start: int, end: int) -> None:
        self.end_of[start], self.start_of[end] = end, start
        insort(self.holes, (end - start, start))

    def close(self, start: int) -> int:
        """Remove the hole that starts here, and return its end."""
        end = self.end_of.pop(start)
        del self.start_of[end], self.holes[bisect_left(self.holes, (end - start, start))]
        return end
