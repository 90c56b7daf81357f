"""Coalescing and vectorisation: how a fusion reads its parameters decides how threads are laid over it.

In XLA: CoalescingAnalysis.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from hlow.analysis.accesses import Access
from hlow.analysis.heroes import is_long_reduction
from hlow.analysis.matmuls import minor_axis
from hlow.backends.gpu.emitters.strategy import Job, cost_of, row_length
from hlow.backends.gpu.tuning import CONCATENATE_COST, REDUCTION_COST
from hlow.indexing import Index, maps
from hlow.indexing.rounding import power_below
from hlow.ir import Node, Op


def is_contiguous(offset: Index, counter: Index) -> bool:
    """Whether neighbouring values of a variable mostly give neighbouring offsets, so that accesses coalesce."""
    if counter.variables.isdisjoint(offset.variables):
        return False
    samples = np.arange(min(counter.high + 1, 64)) + max(counter.high // 2 - 32, 0)
    offsets = offset.evaluate(lambda var: samples if var in counter.variables else (var.low + var.high) // 2)
    return bool(np.mean(np.abs(np.diff(np.broadcast_to(offsets, samples.shape))) == 1) >= 0.5)


def bytes_along(loads: Iterable[Access], counter: Index) -> int:
    """The size of the parameters that are contiguous along a variable."""
    return sum(x.shape.nbytes for x, offset in loads if is_contiguous(offset, counter))


def widest_lanes(job: Job, *divides: int) -> int:
    """The vector width: a thread holds the neighbouring elements of one whole access, unless that is costly."""
    fusion, access = job.fusion, job.tuning.access_bytes
    stored = [*fusion.parameters, *fusion.results]
    largest = max(x.shape.size for x in stored)
    lanes = max(1, access // max(x.dtype.itemsize for x in stored if x.shape.size == largest))
    # An element that sums a short row fills accesses by itself, and more lanes would only part neighbouring threads.
    rows = [access // math.gcd(access, _short_row_bytes(x)) for x in fusion.nodes if _short_row_bytes(x)]
    parts = sum(len(x.operands) for x in fusion.nodes if x.op is Op.CONCATENATE)
    reductions = sum(x.op in maps.REDUCTIONS for x in fusion.nodes)
    cost = cost_of(fusion.nodes) + CONCATENATE_COST * parts + REDUCTION_COST * reductions
    return math.gcd(lanes, power_below(job.tuning.lane_budget // max(cost, 1)), max(rows, default=0), *divides)


def _short_row_bytes(node: Node) -> int:
    """The size of a row, if this is a short reduction along rows; else 0."""
    if node.op is not Op.REDUCE or is_long_reduction(node):
        return 0
    source = node.operands[0]
    return row_length(source.dims) * source.dtype.itemsize if minor_axis(source.dims) in node.attrs["dimensions"] else 0
