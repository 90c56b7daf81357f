"""Sharing the steps of a reduction or a scan among threads."""

from __future__ import annotations

from collections.abc import Callable

from hlow.backends.gpu.emitters.strategy import below, striding
from hlow.backends.gpu.emitters.thread_groups import Running, choose
from hlow.codegen.associative import AssociativeReducer, Values
from hlow.codegen.elemental import Elemental
from hlow.codegen.indices import counting, lane_indices
from hlow.indexing import Index
from hlow.indexing.rounding import ceil_div
from hlow.ir import build
from hlow.llvm import shuffles


def parts_in_use(fold: AssociativeReducer, steps: int, parts: int) -> int:
    """How many of the parts that `accumulate` deals the steps to get any."""
    return min(parts, steps) if fold.ops else ceil_div(steps, ceil_div(steps, parts))


def accumulate(
    e: Elemental,
    fold: AssociativeReducer,
    totals: Running,
    read: Callable[[Index], Values],
    steps: int,
    part: Index,
    lanes: int = 1,
) -> None:
    """Set `totals` to the combination of one part's share of the steps, if it has any. It reads `lanes` at a time.

    Parts take turns, so that neighbouring threads read neighbouring memory, only if the reducer is known to commute.
    """
    k, parts, runs, (lane,) = e.k, part.high + 1, steps // lanes, lane_indices(lanes)
    share = ceil_div(runs, parts)

    def total_of(run: Index) -> Values:
        values: Values = [x.splat(lanes) for x in read(run * lanes + lane)] if lanes > 1 else read(run)
        for width in (lanes >> i for i in range(lanes.bit_length() - 1)):
            even, odd = ([shuffles.shuffle(x, None, range(first, width, 2)) for x in values] for first in (0, 1))
            values = fold.combine(e, even, odd)
        return values

    if fold.ops and share > 1:
        totals.set([k.constant(build.identity_of(op, dtype), dtype) for op, dtype in zip(fold.ops, fold.dtypes)])
        with striding(k, part, runs, parts) as run:
            totals.set(fold.combine(e, totals.get(), total_of(run)))
    else:
        with counting(k, 0, share) as i, below(k, part * share + i, runs) as run:
            values = total_of(run)
            totals.set(choose(k, i - 1, fold.combine(e, totals.get(), values), values))
