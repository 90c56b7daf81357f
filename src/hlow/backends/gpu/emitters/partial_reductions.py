"""Partial reductions: each thread's own share of the reduced axis, ahead of the warp reduction or the scan."""

from __future__ import annotations

from collections.abc import Callable

from hlow.backends.gpu.emitters.strategy import below, striding
from hlow.backends.gpu.emitters.thread_groups import choose
from hlow.codegen.associative import AssociativeReducer, Values
from hlow.codegen.elemental import Elemental
from hlow.codegen.indices import counting, lane_indices
from hlow.indexing import Index
from hlow.indexing.rounding import ceil_div
from hlow.ir import build
from hlow.llvm import shuffles
from hlow.llvm.builder import Variables


def parts_in_use(reducer: AssociativeReducer, length: int, parts: int) -> int:
    """How many of the parts get any elements from `accumulate`."""
    return min(parts, length) if reducer.ops else ceil_div(length, ceil_div(length, parts))


def accumulate(
    e: Elemental,
    reducer: AssociativeReducer,
    totals: Variables,
    read: Callable[[Index], Values],
    length: int,
    part: Index,
    lanes: int = 1,
) -> None:
    """Set `totals` to the reduction of one part's share of the elements, if it has any. It reads `lanes` at a time.

    Parts are interleaved, so that their reads coalesce, only if the reducer is known to commute.
    """
    k, parts = e.k, part.high + 1
    runs = length // lanes
    (lane,) = lane_indices(lanes)
    share = ceil_div(runs, parts)

    def total_of(run: Index) -> Values:
        values: Values = [x.splat(lanes) for x in read(run * lanes + lane)] if lanes > 1 else read(run)
        for width in (lanes >> i for i in range(lanes.bit_length() - 1)):
            even, odd = ([shuffles.shuffle(x, None, range(first, width, 2)) for x in values] for first in (0, 1))
            values = reducer.combine(e, even, odd)
        return values

    if reducer.ops and share > 1:
        totals.set([k.constant(build.identity_of(op, dtype), dtype) for op, dtype in zip(reducer.ops, reducer.dtypes)])
        with striding(k, part, runs, parts) as run:
            totals.set(reducer.combine(e, totals.get(), total_of(run)))
    else:
        with counting(k, 0, share) as i, below(k, part * share + i, runs) as run:
            values = total_of(run)
            totals.set(choose(k, i - 1, reducer.combine(e, totals.get(), values), values))
