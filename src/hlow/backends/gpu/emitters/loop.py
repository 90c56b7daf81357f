"""The loop emitter: a grid-stride loop, each thread on a vector of elements of every result. In XLA: LoopFusion."""

from __future__ import annotations

import math
from collections.abc import Callable

from hlow.analysis.heroes import hero_of
from hlow.backends.gpu.emitters.coalescing import widest_lanes
from hlow.backends.gpu.emitters.strategy import Frame, Job, Phase, Strategy, below, grid_stride, row_length
from hlow.backends.gpu.tuning import BROADCAST_MIN_COPIES, ROW_BLOCK_THREADS
from hlow.codegen.indices import lane_indices
from hlow.indexing import Index
from hlow.indexing.rounding import ceil_div, power_below
from hlow.ir import Computation, Dims, Op


def strategy(job: Job) -> Strategy:
    result = job.fusion.results[0]
    size = result.shape.size
    return Strategy("loop", [over_elements(job, result.dims, lambda frame, at: frame.store_results(at, size))])


def over_elements(job: Job, dims: Dims, emit: Callable[[Frame, Index], None], divides: int = 0) -> Phase:
    """A launch that calls `emit` on every offset in an array. The lanes of one call are a factor of `divides`."""
    size, row = math.prod(dims), row_length(dims)
    # Lanes take threads away, which a small array has too few of already.
    most = power_below(size // (job.target.multiprocessors * job.tuning.busy_threads))
    lanes = widest_lanes(job, most, divides, 0 if _may_span_rows(job.fusion) else row)
    runs, left_over = divmod(size, lanes)

    def emit_run(frame: Frame, run: Index) -> None:
        with below(frame.k, run, runs) as whole:
            emit(frame, whole * lanes + lane_indices(lanes)[0])
        if left_over:
            with frame.k.otherwise():
                emit(frame, runs * lanes + lane_indices(left_over)[0])

    is_block_per_row = row % lanes == 0 and _suits_whole_rows(job, row // lanes)
    threads = row // lanes if is_block_per_row else 0
    return grid_stride(job, ceil_div(size, lanes), emit_run, threads)


def _may_span_rows(fusion: Computation) -> bool:
    """Whether every array is read at the offset that is written, but for small ones that are broadcast."""
    size = fusion.results[0].shape.size
    return not hero_of(fusion) and all(
        node.op.elementwise
        or node.op in (Op.PARAMETER, Op.CONSTANT, Op.TUPLE, Op.RESHAPE, Op.IOTA)
        or (node.op is Op.BROADCAST and node.operands[0].shape.size * BROADCAST_MIN_COPIES <= size)
        for node in fusion.nodes
    )


def _suits_whole_rows(job: Job, threads: int) -> bool:
    """With a block to a row, a row that is broadcast needs no division, and each thread loads its part just once."""
    broadcasts_rows = any(x.op is Op.BROADCAST and len(x.dims) - 1 in x.attrs["dimensions"] for x in job.fusion.nodes)
    return broadcasts_rows and threads in ROW_BLOCK_THREADS and threads % job.target.warp_size == 0
