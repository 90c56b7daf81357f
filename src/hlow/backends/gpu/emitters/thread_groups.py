"""Thread groups: warp reduction and warp scan by shuffles, with shared memory to join a group's warps."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlow.backends.gpu.dialects.thread import Thread
from hlow.backends.gpu.emitters.strategy import below
from hlow.codegen.arrays import Buffer
from hlow.codegen.associative import Values
from hlow.codegen.indices import holds, lane_indices
from hlow.indexing import ZERO, Index
from hlow.indexing.maps import Bound
from hlow.ir import Shape
from hlow.llvm import shuffles
from hlow.llvm.builder import Kernel

Combine = Callable[[Values, Values], Values]  # associative; the earlier elements are on the left


class ThreadGroup:
    """The calling thread's group. A block is cut into groups of `size`, a power of two; all must make each call."""

    def __init__(self, thread: Thread, size: int) -> None:
        self.thread, self.k, self.size = thread, thread.k, size
        self.number, self.rank = thread.id // size, thread.id % size
        self.width = min(size, thread.warp_size)  # members to a warp
        self.warps = size // self.width

    def barrier(self) -> None:
        """Wait for the other members. A group within a warp need not hold up the block."""
        if self.warps == 1:
            self.thread.warp_barrier()
        else:
            self.thread.barrier()

    def reduce(self, values: Values, combine: Combine, count: Index) -> Values:
        """In member 0, the combination of the first `count` members' values, in order.

        It is also a barrier, so member 0 may then overwrite what the others have read.
        """
        values = self._shuffle_reduce(values, combine, self.width, self.rank, count)
        if self.warps == 1:
            self.barrier()
            return values
        totals = self._publish(values, lane=0)
        warp = self.rank % self.warps
        values = self._collect(totals, warp)
        self.barrier()  # in a loop, the next round writes `totals` again
        return self._shuffle_reduce(values, combine, self.warps, warp, (count + self.width - 1) // self.width)

    def scan(self, values: Values, combine: Combine) -> tuple[Values, Values]:
        """The combination of the earlier members' values, which in member 0 is anything; and that of all members'."""
        if self.size == 1:
            return values, values
        k, lane, own_warp = self.k, self.rank % self.width, self.rank // self.width
        for distance in _doublings(self.width):
            earlier = self._shuffled(values, -distance)
            values = choose(k, lane - distance, combine(earlier, values), values)
        totals, within = self._publish(values, lane=self.width - 1), self._shuffled(values, -1)
        before = total = self._collect(totals, ZERO)
        for warp in range(1, self.warps):
            before = choose(k, own_warp - warp, total, before)
            total = combine(total, self._collect(totals, Index.of(warp)))
        self.barrier()
        return choose(k, own_warp - 1, choose(k, lane - 1, combine(before, within), before), within), total

    def _shuffle_reduce(self, values: Values, combine: Combine, width: int, rank: Index, count: Index) -> Values:
        for distance in _doublings(width):
            joined = combine(values, self._shuffled(values, distance))
            values = joined if count.low > rank.high else choose(self.k, count - rank - distance - 1, joined, values)
        return values

    def _shuffled(self, values: Values, distance: int) -> Values:
        return [shuffles.join([self.thread.shuffle(x.lane(i), distance) for i in range(x.lanes)]) for x in values]

    def _publish(self, values: Values, lane: int) -> list[Buffer]:
        """Share the values that one lane of each warp holds."""
        groups = self.thread.threads // self.size
        arrays = [self.thread.shared(Shape(x.dtype, (groups, self.warps, x.lanes))) for x in values]
        with below(self.k, (self.rank - lane) % self.width, 1):
            for array, x in zip(arrays, values):
                array[self.number, self.rank // self.width, *lane_indices(x.lanes)] = x
        self.barrier()
        return arrays

    def _collect(self, arrays: Sequence[Buffer], warp: Index) -> Values:
        return [array[self.number, warp, *lane_indices(array.shape.dims[-1])] for array in arrays]


def choose(k: Kernel, test: Index, chosen: Values, others: Values) -> Values:
    """`chosen` where `test` is not negative, and `others` elsewhere."""
    if test.high < 0:
        return others
    which = holds(k, [Bound(test, 0, test.high)])
    return [k.select(which, x, y) for x, y in zip(chosen, others)]


def _doublings(limit: int) -> list[int]:
    return [1 << i for i in range(limit.bit_length() - 1)]
