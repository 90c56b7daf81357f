"""Emitters for several slices of one input, and for a dynamic-update-slice in place.

In XLA, the second is InPlaceDynamicUpdateSliceFusion.
"""

from __future__ import annotations

import math

from hlow.analysis.matmuls import minor_axis
from hlow.backends.gpu.emitters.loop import over_elements
from hlow.backends.gpu.emitters.strategy import Frame, Job, Strategy
from hlow.codegen.indices import holds, lanes_of
from hlow.indexing import Index, delinearize, maps
from hlow.ir import Computation, Node, Op
from hlow.ir.attributes import Range


def are_slices_of_one(fusion: Computation) -> bool:
    """Whether the results are slices of one array, and cover much of it."""
    results = fusion.results
    if any(x.op is not Op.SLICE or x.operands != results[0].operands for x in results):
        return False
    return 2 * sum(x.shape.size for x in results) >= results[0].operands[0].shape.size > 1


def slices_strategy(job: Job) -> Strategy:
    """One pass over the input computes each element once, and stores it in every slice that holds it."""
    (source,) = job.fusion.results[0].operands
    axis = minor_axis(source.dims)
    minor: list[Range] = [x.attrs["slice"][axis] for x in job.fusion.results]
    # The lanes of a thread must lie all inside or all outside each slice.
    edges = math.gcd(source.dims[axis], *[math.gcd(r.start, r.limit) if r.stride == 1 else 1 for r in minor])

    def emit(frame: Frame, offset: Index) -> None:
        lane, first = offset.partition(lambda atom: lanes_of(atom) > 1)
        value, lanes = frame.element(source, delinearize(offset, source.dims)), lanes_of(offset)
        for result, output in zip(job.fusion.results, frame.outputs):
            strided = [(i - r.start, r.stride) for i, r in zip(delinearize(first, source.dims), result.attrs["slice"])]
            if choice := maps.undilated(result, strided):
                with frame.k.when(holds(frame.k, choice.bounds)):
                    # Spelled in whole runs, so that the store is seen to be aligned.
                    output.store(output.offset_of(choice.at) // lanes * lanes + lane, value)

    return Strategy("slices", [over_elements(job, source.dims, emit, edges)])


def update_strategy(job: Job, hero: Node) -> Strategy:
    """A dynamic-update-slice whose output already holds its operand: only the update is touched."""
    update = hero.operands[1]

    def emit(frame: Frame, offset: Index) -> None:
        at = delinearize(offset, update.dims)
        written = maps.updated(hero, at, frame.element.lookup)
        frame.outputs[0][written] = frame.element(update, at)

    return Strategy("update in place", [over_elements(job, update.dims, emit)])
