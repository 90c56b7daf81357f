"""Scatter, in place. Windows go in order, so colliding updates always give one result. In XLA: CpuScatterFusion.

Threads share the indices if no two windows can meet. Otherwise each may take a band of the result, look through all
of the indices, and do the windows that fall in its band.
"""

from __future__ import annotations

import math
from functools import partial

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.lines import units
from hlow.backends.cpu.emitters.loops import axes
from hlow.backends.cpu.emitters.loops.nest import Nest
from hlow.backends.cpu.emitters.strategy import Frame, Job, Phase, Strategy
from hlow.codegen.arrays import load_all, store_all
from hlow.codegen.indices import as_index, loop_nest, value_of
from hlow.codegen.scatter import Scatter
from hlow.indexing import MultiIndex, delinearize
from hlow.ir import Node
from hlow.ir.dtypes import S64
from hlow.llvm.values import Value


def strategy(job: Job, hero: Node) -> Strategy:
    windows = _Windows(job, Scatter(hero))
    count = math.prod(windows.shared)
    cost = windows.count * (tuning.SCATTER_INDEX_COST + windows.cost)
    # A band is worth having while its windows cost more than looking through the indices does.
    threads = job.options.threads or job.target.cores
    bands = min(threads, int(cost / tuning.TASK_COST), int(windows.cost / tuning.SCATTER_INDEX_COST))
    if count == 1 and bands > 1 and (axis := windows.banded_axis) is not None:
        phase = Phase(partial(windows.emit_bands, axis, bands), bands, cost / bands)
        return Strategy("scatter in bands", [phase], local_bytes=tuning.SCATTER_FILTER_BLOCK * S64.itemsize)
    return Strategy("scatter", [Phase(windows.emit, count, cost / count)])


class _Windows:
    def __init__(self, job: Job, scatter: Scatter) -> None:
        self.scatter = scatter
        lanes, sizes = axes.register_lanes(job.fusion, job.target), scatter.window_sizes
        inner = max((d for d, size in enumerate(sizes) if size > 1), default=None)
        widest = tuning.SCATTER_MOST_REGISTERS * lanes
        self.nest = Nest(sizes, {} if inner is None else {inner: min(sizes[inner], widest)})
        self.count = math.prod(scatter.batch_sizes)
        self.cost = 3 * math.prod(sizes) / lanes
        self.shared = scatter.batch_sizes[: scatter.independent_axes]

    @property
    def banded_axis(self) -> int | None:
        """An indexed axis of the result, along which a window is one element."""
        scatter = self.scatter
        indexed = [d for d in scatter.attrs["scatter_dims_to_operand_dims"] if scatter.extent.get(d, 1) == 1]
        return max(indexed, key=scatter.dims.__getitem__, default=None)

    def emit(self, frame: Frame) -> None:
        k, sizes = frame.k, self.scatter.batch_sizes
        for outer in units(frame, *self.shared):
            with loop_nest(k, sizes[len(self.shared) :]) as inner:
                self._update(frame, outer + inner)

    def emit_bands(self, axis: int, bands: int, frame: Frame) -> None:
        k, scatter = frame.k, self.scatter
        low, high = (edge * scatter.dims[axis] // bands for edge in (frame.begin, frame.end))

        def batch(number: Value) -> MultiIndex:
            return delinearize(as_index(number, 0, self.count - 1), scatter.batch_sizes)

        with k.loop(0, self.count, tuning.SCATTER_FILTER_BLOCK) as first:
            # Listing the band's windows first takes no branch, which would be mispredicted half of the time.
            listed = k.variable(k.constant(0, S64))
            with k.loop(first, k.min(first + tuning.SCATTER_FILTER_BLOCK, self.count)) as number:
                start = value_of(k, scatter.starts(frame.element, batch(number))[0][axis], S64)
                frame.local.at(listed.get(), S64).store(number)
                listed.set(listed.get() + ((start >= low) & (start < high)).cast(S64))
            with k.loop(0, listed.get()) as i:
                self._update(frame, batch(frame.local.at(i, S64).load(S64)))

    def _update(self, frame: Frame, batch: MultiIndex) -> None:
        scatter, e = self.scatter, frame.element
        starts, inside = scatter.starts(e, batch)

        def update(offsets: MultiIndex) -> None:
            source, destination = scatter.element_indices(batch, offsets, starts)
            operands = load_all(frame.outputs, *destination) + [e(x, source) for x in scatter.updates]
            store_all(frame.outputs, destination, e.call(scatter.combiner, operands))

        with frame.k.when(inside):
            self.nest.emit(frame.k, None, update, may_repeat=False)
