"""A vectorised loop nest: peeled at its cuts, with remainders, and parallel along its outer axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import field, replace
from itertools import pairwise

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.strategy import Frame, Job, Phase
from hlow.codegen.indices import between, counting, lane_indices, loop_nest
from hlow.indexing import Index, MultiIndex, delinearize
from hlow.indexing.rounding import ceil_div
from hlow.ir import Dims
from hlow.ir.records import dataclass
from hlow.ir.shapes import inverse_permutation
from hlow.llvm.builder import Kernel
from hlow.llvm.values import Value


@dataclass(frozen=True)
class Nest:
    sizes: Dims
    widths: dict[int, int] = field(default_factory=dict)  # lanes, for each axis that has some
    cuts: Sequence[int] = ()  # where the last vector axis is peeled
    rows: int = 0  # as in `Job`
    # Cache blocking: trips of a vector axis that go innermost, so that a transpose reads and writes long runs.
    blocks: dict[int, int] = field(default_factory=dict)
    keeps_step: bool = False  # loads need every vector to start a whole number of vectors after the first
    is_unrolled: bool = False  # fully, so that every index is a constant and small arrays can be registers
    chosen_axes: range | None = None  # by `among`
    order: Dims = ()  # if the loops were interchanged, the axis of the body's index that each goes along

    def interchanged(self, order: Sequence[int]) -> Nest:
        """Loop interchange, outermost first."""
        widths = {d: self.widths[old] for d, old in enumerate(order) if old in self.widths}
        return replace(self, sizes=tuple(self.sizes[d] for d in order), widths=widths, order=tuple(order))

    def among(self, threads: int) -> Nest:
        """The same loops, shared along other axes if the usual ones have too few trips for these threads."""
        wanted = tuning.UNITS_PER_THREAD * threads
        first = min(self.widths, default=len(self.sizes))
        leading, later = map(range, range(1, first + 1)), (range(d, d + 1) for d in range(first, len(self.sizes)))

        def trips(axes: range) -> int:
            run = 4 if axes and axes[0] > 0 and axes != self.shared_axes else 1  # a strip of one trip is scattered
            return min(wanted, math.prod(self.sizes[d] // self.step(d) for d in axes) // run)

        best = max([self.shared_axes, *leading, *later], key=trips)
        return self if self.rows else replace(self, chosen_axes=best)

    @property
    def shared_axes(self) -> range:
        """The axes whose trips are the units of work: some leading ones with no lanes, or any one."""
        if self.chosen_axes is not None:
            return self.chosen_axes
        first = min(self.widths, default=len(self.sizes))
        if self.rows:
            return range(row_axes(self.sizes, self.rows))
        count = next((n for n in range(first) if math.prod(self.sizes[:n]) >= tuning.LOOP_ENOUGH_UNITS), first)
        vectors = self.sizes[first] // self.widths[first] if self.widths else 0
        if math.prod(self.sizes[:count]) < min(tuning.LOOP_ENOUGH_UNITS // 8, vectors // 4):
            return range(first, first + 1)
        return range(count)

    def step(self, axis: int) -> int:
        return self.widths.get(axis, 1) * self.blocks.get(axis, 1)

    def unrolled(self, job: Job, lanes: int, body_size: int) -> Nest:
        """In a tight loop, a copy of the body for each register: the masks of wider vectors are packed and unpacked."""
        widths = {d: min(width, lanes) for d, width in self.widths.items()}
        copies = math.prod(ceil_div(n, widths.get(d, 1)) for d, n in enumerate(self.sizes))
        is_short = copies <= tuning.TIGHT_LOOP_MOST_COPIES and copies * body_size <= tuning.UNROLL_MOST_OPS
        is_plain = len(widths) == 1 and not (self.rows or self.cuts or self.keeps_step)
        return replace(self, widths=widths, is_unrolled=True) if job.is_tight and is_short and is_plain else self

    def phase(self, emit: Callable[[Frame], None], element_cost: float) -> Phase:
        shared = self.shared_axes
        trips = math.prod(self.sizes[d] for d in shared)
        units = self.rows or trips
        step = self.step(shared[0]) if shared else 1
        return Phase(emit, units, element_cost * math.prod(self.sizes) / units, step // math.gcd(step, trips // units))

    def emit(
        self, k: Kernel, limits: tuple[Value, Value] | None, body: Callable[[MultiIndex], None], *, may_repeat: bool
    ) -> None:
        """Call `body` on every index. With `may_repeat`, a remainder is a whole vector that overlaps the one before."""
        shared = self.shared_axes
        trips = math.prod(self.sizes[d] for d in shared)
        scale = trips // (self.rows or trips)
        limits = (limits[0] * scale, limits[1] * scale) if limits and scale > 1 else limits
        _NestEmitter(self, k, body, limits, may_repeat and not self.keeps_step).loops((), ())


def row_axes(sizes: Dims, rows: int) -> int:
    """How many leading axes it takes to tell a pipeline's rows apart."""
    return next(n for n in range(len(sizes) + 1) if math.prod(sizes[:n]) % rows == 0)


def with_whole_rows(sizes: Dims, rows: int) -> Dims:
    """With an inner axis split where a pipeline's row ends, so that there is one for the lanes to go along."""
    count = row_axes(sizes, rows) if rows else 0
    if count < 2:
        return sizes
    outer = rows // math.gcd(rows, math.prod(sizes[: count - 1]))
    inner = sizes[count - 1] // outer
    return (*sizes[: count - 1], outer, inner, *sizes[count:]) if inner > 1 else sizes


class _NestEmitter:
    def __init__(
        self,
        nest: Nest,
        k: Kernel,
        body: Callable[[MultiIndex], None],
        limits: tuple[Value, Value] | None,
        may_repeat: bool,
    ) -> None:
        self.nest, self.k, self.body, self.limits, self.may_repeat = nest, k, body, limits, may_repeat
        self.shared = nest.shared_axes if limits else range(0)
        self.is_unrolled = nest.is_unrolled and not limits

    def loops(self, starts: MultiIndex, lanes: Dims) -> None:
        """Open the loop of the next axis. `starts` and `lanes` hold each outer axis's first index and lane count."""
        nest, d = self.nest, len(starts)
        if d == len(nest.sizes):
            self.innermost(starts, lanes)
        elif d in nest.widths:
            edges = [0, *nest.cuts, nest.sizes[d]] if d == max(nest.widths) else [0, nest.sizes[d]]
            for low, high in pairwise(edges):
                self.piece(starts, lanes, low, high)
        elif d in self.shared and self.limits:
            sizes = nest.sizes[d : self.shared.stop]
            with between(self.k, *self.limits, math.prod(sizes)) as unit:
                self.loops(starts + delinearize(unit, sizes), lanes + (1,) * len(sizes))
        elif self.is_unrolled:
            for number in range(nest.sizes[d]):
                self.loops((*starts, Index.of(number)), (*lanes, 1))
        else:
            with counting(self.k, 0, nest.sizes[d]) as i:
                self.loops((*starts, i), (*lanes, 1))

    def piece(self, starts: MultiIndex, lanes: Dims, low: int, high: int) -> None:
        """The peeled piece from `low` to `high` of a vector axis."""
        d, length = len(starts), high - low
        width, step = self.nest.widths[d], self.nest.step(d)
        steps_back = self.may_repeat and length > step and not (self.nest.rows and d in self.shared)
        first = low  # of the first vector, which is clamped to the piece as the last one is
        if steps_back and length >= tuning.LOOP_LEAST_ALIGNED_TRIPS * step:
            first -= low % (math.gcd(width, self.nest.sizes[d]) if d else width)
        whole = ceil_div(high - first, step) if steps_back else length // step
        if self.is_unrolled:
            for number in range(whole):
                self.loops((*starts, Index.of(min(max(number * step + first, low), high - step))), (*lanes, width))
        elif whole:
            with self.trips(d, first, whole, step) as i:
                self.loops((*starts, (i * step + first).clamp(low, high - step)), (*lanes, width))
        if (rest := length - whole * step) > 0:
            assert d not in self.nest.blocks
            with self.trips(d, high - rest, 1, step):
                self.loops((*starts, Index.of(high - rest)), (*lanes, rest))

    @contextmanager
    def trips(self, d: int, low: int, count: int, step: int) -> Iterator[Index]:
        """Count vectors from `low`; on a shared axis, only those that start within this task's limits."""
        k = self.k
        if d not in self.shared or self.limits is None:
            with counting(k, 0, count) as i:
                yield i
        else:
            first, last = (k.min(k.max(limit + (step - 1 - low), 0) // step, count) for limit in self.limits)
            # A pipeline has memory only for this task's rows, so no load may be hoisted out of a loop with no trips.
            with k.when(first < last) if self.nest.rows else nullcontext(), between(k, first, last, count) as trip:
                yield trip

    def innermost(self, starts: MultiIndex, lanes: Dims) -> None:
        at = [start + lane for start, lane in zip(starts, lane_indices(*lanes))]
        with loop_nest(self.k, self.nest.blocks.values()) as trips:
            for d, trip in zip(self.nest.blocks, trips):
                at[d] += trip * lanes[d]
            self.body(tuple([at[d] for d in inverse_permutation(self.nest.order)] or at))
