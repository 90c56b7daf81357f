"""Scatter, in place. Windows go in order, so colliding updates always give one result. In XLA: CpuScatterFusion.

Where a window cuts across rows of the result, as in `x.at[:, i]`, the loops are interchanged: threads take rows, and
do their share of every window. Otherwise they share the indices if no two windows can meet; or each may take a band of
the result, look through all of the indices, and do the windows that fall in its band.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from hlow.analysis.matmuls import minor_axis
from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.lines import units
from hlow.backends.cpu.emitters.loops import axes
from hlow.backends.cpu.emitters.loops.nest import Nest
from hlow.backends.cpu.emitters.strategy import Frame, Job, Phase, Strategy
from hlow.codegen.indices import as_index, between, loop_nest, value_of
from hlow.codegen.scatter import Scatter
from hlow.indexing import ZERO, Index, MultiIndex, delinearize, linearize
from hlow.indexing.rounding import ceil_div
from hlow.ir import Node
from hlow.ir.dtypes import S64
from hlow.llvm.values import Value

Starts = dict[int, Index]  # a window's corner, along each indexed axis


def strategy(job: Job, hero: Node) -> Strategy:
    scatter = Scatter(hero)
    list_bytes = 2 * tuning.SCATTER_LIST_BLOCK * S64.itemsize
    across = _Windows(job, scatter, _row_axes(scatter))
    if across.rows >= tuning.SCATTER_ROWS_IN_TILE.start and across.count > 1:
        return Strategy("scatter by rows", [across.by_rows()], local_bytes=list_bytes)
    windows = _Windows(job, scatter)
    count = math.prod(windows.shared)
    cost = windows.count * (tuning.SCATTER_INDEX_COST + windows.cost)
    # A band is worth having while its windows cost more than looking through the indices does.
    threads = job.options.threads or job.target.cores
    bands = min(threads, int(cost / tuning.TASK_COST), int(windows.cost / tuning.SCATTER_INDEX_COST))
    if count == 1 and bands > 1 and (axis := windows.banded_axis) is not None:
        phase = Phase(partial(windows.emit_bands, axis, bands), bands, cost / bands)
        return Strategy("scatter in bands", [phase], local_bytes=list_bytes)
    return Strategy("scatter", [Phase(windows.emit, count, cost / count)])


def _row_axes(scatter: Scatter) -> int:
    """How many of a window's axes come before every indexed axis of the result."""
    first = min(scatter.attrs["scatter_dims_to_operand_dims"], default=0)
    return sum(d < first for d in scatter.spanned)


class _Windows:
    """The first `row_axes` of a window are left to outer loops."""

    def __init__(self, job: Job, scatter: Scatter, row_axes: int = 0) -> None:
        self.scatter = scatter
        self.row_sizes, sizes = scatter.window_sizes[:row_axes], scatter.window_sizes[row_axes:]
        self.rows, self.count = math.prod(self.row_sizes), math.prod(scatter.batch_sizes)
        inner, lanes = minor_axis(sizes), axes.register_lanes(job.fusion, job.target)
        is_contiguous = inner >= 0 and scatter.spanned[row_axes + inner] == minor_axis(scatter.dims)
        self.nest = Nest(
            sizes, {inner: min(sizes[inner], tuning.SCATTER_MOST_REGISTERS * lanes)} if is_contiguous else {}
        )
        self.cost = 3 * math.prod(sizes) / (min(lanes, sizes[inner]) if is_contiguous else 1)
        self.shared = scatter.batch_sizes[: scatter.independent_axes]

    @property
    def banded_axis(self) -> int | None:
        """An indexed axis of the result, along which a window is one element."""
        scatter = self.scatter
        indexed = [d for d in scatter.attrs["scatter_dims_to_operand_dims"] if scatter.extent.get(d, 1) == 1]
        return max(indexed, key=scatter.dims.__getitem__, default=None)

    def emit(self, frame: Frame) -> None:
        k, scatter = frame.k, self.scatter
        for outer in units(frame, *self.shared):
            with loop_nest(k, scatter.batch_sizes[len(self.shared) :]) as inner:
                starts, inside = scatter.starts(frame.element, outer + inner)
                with k.when(inside):
                    self._update(frame, outer + inner, (), self._corner(starts))

    def emit_bands(self, axis: int, bands: int, frame: Frame) -> None:
        k = frame.k
        low, high = (edge * self.scatter.dims[axis] // bands for edge in (frame.begin, frame.end))

        def is_in_band(starts: Starts) -> Value:
            start = value_of(k, starts[axis], S64)
            return (start >= low) & (start < high)

        with k.loop(0, self.count, tuning.SCATTER_LIST_BLOCK) as first:
            listed = self._list(frame, (), first, is_in_band)
            with self._each_listed(frame, (), listed) as (batch, corner):
                self._update(frame, batch, (), corner)

    def by_rows(self) -> Phase:
        """A unit is a tile of rows, and one index along the batching axes."""
        members = self.scatter.batch_sizes[: self.scatter.batching_axes]
        count, allowed = self.count // math.prod(members), tuning.SCATTER_ROWS_IN_TILE
        row_length = math.prod(self.scatter.dims) // (self.rows * math.prod(members))
        is_short = max(count, row_length) <= tuning.SCATTER_SHORT_ROW
        most = allowed.stop * (4 if is_short else 1)
        tile = min(max(self.rows * math.prod(members) // tuning.LOOP_ENOUGH_UNITS, allowed.start), most)
        tiles = ceil_div(self.rows, tile)

        def emit(frame: Frame) -> None:
            k = frame.k
            for *member, which in units(frame, *members, tiles):
                top = value_of(k, which * tile)
                with k.loop(0, count, tuning.SCATTER_LIST_BLOCK) as first:
                    windows = self._each_listed(frame, tuple(member), self._list(frame, tuple(member), first))
                    rows = between(k, top, k.min(top + tile, self.rows), self.rows)
                    if is_short:
                        with windows as (batch, corner), rows as row:
                            self._update(frame, batch, delinearize(row, self.row_sizes), corner)
                    else:
                        with rows as row, windows as (batch, corner):
                            self._update(frame, batch, delinearize(row, self.row_sizes), corner)

        return Phase(emit, math.prod(members) * tiles, count * (tuning.SCATTER_INDEX_COST + tile * (self.cost + 2)))

    def _list(
        self, frame: Frame, member: MultiIndex, first: Value, is_wanted: Callable[[Starts], Value] | None = None
    ) -> Value:
        """Put the number and corner of each window of a block in local memory, if it is in bounds. Returns how many.

        That takes no branch, which in a band would be mispredicted half of the time.
        """
        k, count = frame.k, math.prod(self.scatter.batch_sizes[len(member) :])
        listed = k.variable(k.constant(0, S64))
        with k.loop(first, k.min(first + tuning.SCATTER_LIST_BLOCK, count)) as number:
            starts, inside = self.scatter.starts(frame.element, self._batch(member, number))
            entry = frame.local.at(2 * listed.get(), S64)
            entry.store(number)
            entry.at(1, S64).store(value_of(k, self._corner(starts), S64))
            listed.set(listed.get() + (inside & is_wanted(starts) if is_wanted else inside).cast(S64))
        return listed.get()

    @contextmanager
    def _each_listed(self, frame: Frame, member: MultiIndex, listed: Value) -> Iterator[tuple[MultiIndex, Index]]:
        """A loop over the list, which gives a window's index in the batch and its corner."""
        with frame.k.loop(0, 2 * listed, 2) as i:
            number, corner = (frame.local.at(i, S64).at(part, S64).load(S64) for part in (0, 1))
            yield self._batch(member, number), as_index(corner, 0, math.prod(self.scatter.dims) - 1)

    def _batch(self, member: MultiIndex, number: Value) -> MultiIndex:
        sizes = self.scatter.batch_sizes[len(member) :]
        return member + delinearize(as_index(number, 0, math.prod(sizes) - 1), sizes)

    def _corner(self, starts: Starts) -> Index:
        dims = self.scatter.dims
        return linearize([starts.get(d, ZERO) for d in range(len(dims))], dims)

    def _update(self, frame: Frame, batch: MultiIndex, row: MultiIndex, corner: Index) -> None:
        scatter, e = self.scatter, frame.element

        def update(offsets: MultiIndex) -> None:
            source, within = scatter.element_indices(batch, row + offsets, {})
            place = corner + linearize(within, scatter.dims)
            operands = [x.load(place) for x in frame.outputs] + [e(x, source) for x in scatter.updates]
            for output, value in zip(frame.outputs, e.call(scatter.combiner, operands), strict=True):
                output.store(place, value)

        self.nest.emit(frame.k, None, update, may_repeat=False)
