"""The loops over a long reduction's reduced axes, which add each element to the accumulators."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext

from hlow.codegen.indices import Lane, between, counting, lane_indices, lanes_of, value_of
from hlow.codegen.reductions import Reducer
from hlow.indexing import ZERO, Index, MultiIndex, maps
from hlow.indexing.rounding import round_up
from hlow.ir import Dims
from hlow.ir.records import NamedTuple, dataclass
from hlow.llvm import shuffles
from hlow.llvm.builder import Kernel, Variables
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value


class TripRange(NamedTuple):
    """Some of the trips of one loop: from `first` up to `last`."""

    axis: int
    first: Value
    last: Value


@dataclass(frozen=True)
class ReducedLoops:
    reduced: Dims  # the sizes of the reduced axes
    sizes: Dims  # the same elements in the same order, as the loops take them
    axis: int | None = None  # the loop that is vectorised, if one is
    width: int = 1
    register: int = 1  # lanes

    @property
    def trips(self) -> Dims:
        return tuple(n // self.width if d == self.axis else n for d, n in enumerate(self.sizes))

    def reduce(self, reducer: Reducer, at: MultiIndex, start: list[Value], part: TripRange | None) -> list[Value]:
        """The reduction of a result's elements, or of those in a range of trips."""
        k, lanes = reducer.e.k, lanes_of(*at)
        if self.axis is not None and lanes > 1:
            return self._one_result_at_a_time(reducer, at, start, part)
        totals = Variables(k, start, max(self.width, lanes))
        with ExitStack() as loops:
            step = [
                ZERO if d == self.axis else loops.enter_context(self._loop(k, d, part)) for d in range(len(self.sizes))
            ]
            if self.axis is None:
                self._take(reducer, totals, at, step, lanes)
            else:
                self._take_row(reducer, totals, at, step, part)
        values = totals.get()
        return values if self.axis is None else shuffles.reduce_lanes(values, reducer.combine)

    def _one_result_at_a_time(
        self, reducer: Reducer, at: MultiIndex, start: list[Value], part: TripRange | None
    ) -> list[Value]:
        k, lanes = reducer.e.k, lanes_of(*at)
        (lane,) = {var for index in at for var in index.variables if isinstance(var, Lane)}
        results = [Pointer.stack(k, lanes * dtype.itemsize) for dtype in reducer.dtypes]
        with counting(k, 0, lanes) as i:
            one = tuple(index.substitute({lane: i}) for index in at)
            for result, value in zip(results, self.reduce(reducer, one, start, part)):
                result.at(value_of(k, i), value.dtype).store(value)
        return [result.load(dtype, lanes) for result, dtype in zip(results, reducer.dtypes)]

    def _take_row(
        self, reducer: Reducer, totals: Variables, at: MultiIndex, step: list[Index], part: TripRange | None
    ) -> None:
        assert self.axis is not None
        k, d = reducer.e.k, self.axis
        with self._loop(k, d, part) as i:
            step[d] = i * self.width + lane_indices(self.width)[0]
            self._take(reducer, totals, at, step, self.width)
        if rest := self.sizes[d] % self.width:
            # Whole registers, which step back over some elements, compile far sooner than an odd number of lanes.
            lanes = min(round_up(rest, self.register), self.width)
            step[d] = self.sizes[d] - lanes + lane_indices(lanes)[0]
            with k.when(part.last.eq(self.trips[d])) if part and part.axis == d else nullcontext():
                self._take(reducer, totals, at, step, lanes, repeated=lanes - rest)

    def _take(
        self, reducer: Reducer, totals: Variables, at: MultiIndex, step: Sequence[Index], lanes: int, repeated: int = 0
    ) -> None:
        """One step, in the first `lanes` of the accumulators; but the first `repeated` of those stay as they were."""
        old = totals.get()
        index = maps.reshaped(tuple(step), self.sizes, self.reduced)
        new = reducer.take([shuffles.part(x, 0, lanes) for x in old], at, index)
        width = old[0].lanes
        picks = [i if repeated <= i < lanes else width + i for i in range(width)]
        totals.set(shuffles.shuffle(shuffles.widened(x.splat(lanes), width), y, picks) for x, y in zip(new, old))

    def _loop(self, k: Kernel, axis: int, part: TripRange | None) -> AbstractContextManager[Index]:
        if part and part.axis == axis:
            return between(k, part.first, part.last, self.trips[axis])
        return counting(k, 0, self.trips[axis])
