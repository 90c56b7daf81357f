"""The loop emitter, with one trip for each element: elementwise fusions, transposes, and slices updated in place."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from hlow.analysis.accesses import Accesses, Reader, loop_index, results_at, trace
from hlow.backends.cpu.emitters.loops import axes
from hlow.backends.cpu.emitters.loops.nest import with_whole_rows
from hlow.backends.cpu.emitters.loops.unrolled import unrolled_strategy
from hlow.backends.cpu.emitters.loops.vectorisation import cache_blocked, strip_mined, vectorisations
from hlow.backends.cpu.emitters.strategy import Frame, Job, Strategy
from hlow.indexing import Index, MultiIndex, linearize, maps
from hlow.ir import Dims, Node


def loop_strategy(job: Job, update: Node | None = None) -> Strategy:
    fusion = job.fusion
    dims = (update.operands[1] if update else fusion.results[0]).dims

    @cache
    def survey(at: MultiIndex, sizes: Dims) -> tuple[Accesses, list[Index]]:
        """What one trip reads, and the offsets that it writes."""
        if update is None:
            return trace(fusion, results_at(fusion, at, sizes)), [linearize(at, sizes)] * len(fusion.results)
        reader = Reader()
        written, reads = reader.updated(update, maps.reshaped(at, sizes, dims))
        return trace(fusion, reads, reader), [linearize(written, update.dims)]

    def indices_at(at: MultiIndex, sizes: Dims) -> list[Index]:
        found, stores = survey(at, sizes)
        return found.indices() + stores

    sizes = with_whole_rows(axes.refine(dims, indices_at), job.rows)
    at = loop_index(sizes)
    lanes = axes.register_lanes(fusion, job.target)
    found, stores = survey(at, sizes)
    cost, nest = min(vectorisations(sizes, at, found, stores, lanes, job), key=lambda x: x.cost)
    if update is None and (unrolled := unrolled_strategy(job, sizes, lanes, cost)):
        return unrolled
    nest = cache_blocked(strip_mined(nest, at, found, job), fusion.results[0].dtype.itemsize)
    nest = nest.unrolled(job, lanes, found.size).among(job.threads)

    def emit(frame: Frame) -> None:
        def body(at: MultiIndex) -> None:
            if update is None:
                frame.store_all(at, sizes)
                return
            at = maps.reshaped(at, sizes, dims)
            written = maps.updated(update, at, frame.element.lookup)
            frame.outputs[0][written] = frame.element(update.operands[1], at)

        # An element that is overwritten in place cannot be computed a second time.
        may_repeat = not frame.reads_outputs
        (nest if may_repeat else replace(nest, blocks={})).emit(frame.k, frame.limits, body, may_repeat=may_repeat)

    name = "transpose" if len(nest.widths) > 1 else "loop"
    return Strategy("update" if update else name, [nest.phase(emit, cost)])
