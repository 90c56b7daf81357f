"""Full unrolling of a tiny axis, such as the parts of a complex number or the channels of a pixel.

Each index along that axis is then a constant: a concatenation picks its part while compiling, and the copies of the
body share their loads and their work.
"""

from __future__ import annotations

from functools import partial

from hlow.analysis.accesses import loop_index, repeats, results_at, trace
from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.loops import axes
from hlow.backends.cpu.emitters.loops.nest import Nest, row_axes
from hlow.backends.cpu.emitters.strategy import Frame, Job, Strategy
from hlow.codegen.indices import lane_indices, lanes_of
from hlow.indexing import Index, MultiIndex, linearize, maps
from hlow.ir import Computation, Dims
from hlow.llvm import shuffles


def unrolled_strategy(job: Job, sizes: Dims, lanes: int, rival: float) -> Strategy | None:
    """The best that costs less than `rival` for each element. Lanes go along the last of the other axes."""
    best = None
    first = row_axes(sizes, job.rows) if job.rows else 0
    tiny = [axis for axis in range(first, len(sizes)) if sizes[axis] <= tuning.UNROLL_LONGEST_AXIS]
    for axis in tiny[:1] + tiny[1:][-1:]:  # each try traces the whole fusion, and a tensor may have dozens
        others = sizes[:axis] + sizes[axis + 1 :]
        if not others or others[-1] < lanes:
            continue
        if len(others) == first > 1:  # the lanes would go along one of several axes that tell a pipeline's rows apart
            continue
        at = loop_index(others)
        found = trace(job.fusion, [x for copy in _copies(job.fusion, at, sizes, axis) for x in copy])
        along = axes.variables(at)[-1]
        cuts = axes.cuts(found, along)
        if found.size * (len(cuts) + 1) > tuning.UNROLL_MOST_OPS or (cuts and len(others) == first):
            continue
        strides = [(axes.stride_along(load.offset, along, bool(cuts)), repeats([load.offset])) for load in found.loads]
        # An element of a tiny group costs a shuffle or two, since the group is loaded once for all.
        loads = sum((3 if step == sizes[axis] else axes.access_cost(step, lanes)) * times for step, times in strides)
        stores = len(job.fusion.results) * sizes[axis] * (3 if axis == len(others) else 1)
        cost = (found.work + loads + stores + 1) / (lanes * sizes[axis])
        if cost * tuning.UNROLL_MARGIN < rival:
            nest = (
                Nest(others, {len(others) - 1: lanes}, cuts, job.rows)
                .unrolled(job, lanes, found.size)
                .among(job.threads)
            )
            rival = cost * tuning.UNROLL_MARGIN
            best = Strategy("unrolled loop", [nest.phase(partial(_emit, nest, sizes, axis), cost * sizes[axis])])
    return best


def _copies(fusion: Computation, at: MultiIndex, sizes: Dims, axis: int) -> list[list[maps.Choice]]:
    """For each index along the tiny axis, the element of each result."""
    return [results_at(fusion, (*at[:axis], Index.of(i), *at[axis:]), sizes) for i in range(sizes[axis])]


def _emit(nest: Nest, sizes: Dims, axis: int, frame: Frame) -> None:
    def body(at: MultiIndex) -> None:
        copies, lanes = _copies(frame.fusion, at, sizes, axis), lanes_of(*at)
        values = [[frame.element(x.operand, x.at).splat(lanes) for x in copy] for copy in copies]
        for output, wanted, parts in zip(frame.outputs, zip(*copies), zip(*values)):
            if axis < len(at):
                for choice, part in zip(wanted, parts):
                    output[choice.at] = part
            else:
                _, start = linearize((*at, Index.of(0)), sizes).partition(lambda atom: lanes_of(atom) > 1)
                output.store(start + lane_indices(lanes * len(parts))[0], shuffles.interleave(parts))

    nest.emit(frame.k, frame.limits, body, may_repeat=not frame.reads_outputs)
