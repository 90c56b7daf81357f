"""Vectorisation: each choice of vector axes and unroll factor for a loop nest, costed by its loads and stores."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hlow.analysis.accesses import Accesses, repeats
from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.loops import axes
from hlow.backends.cpu.emitters.loops.nest import Nest, row_axes
from hlow.backends.cpu.emitters.strategy import Job
from hlow.indexing import Index, MultiIndex, Var
from hlow.indexing.rounding import ceil_div, round_up
from hlow.ir import Dims
from hlow.ir.records import NamedTuple

_CACHE_LINE = 64


class Vectorisation(NamedTuple):
    cost: float  # instructions for each element
    nest: Nest


def vectorisations(
    sizes: Dims, at: MultiIndex, found: Accesses, stores: Sequence[Index], lanes: int, job: Job
) -> Iterator[Vectorisation]:
    """Each way to run the loops: on scalars, vectorised along one axis, or on a tile of two."""
    loops, rows = axes.variables(at), job.rows
    accesses = sum(repeats([offset]) * count for offset, count in found.offsets.items()) + len(stores)
    yield Vectorisation(found.work + accesses + 1, Nest(sizes, rows=rows))
    # A pipeline's rows must be whole trips of the outer loops, or ranges of the one outermost.
    of_rows = row_axes(sizes, rows) if rows else 0
    first = of_rows if of_rows > 1 else 0
    for d in reversed(range(first, len(sizes))):
        size = sizes[d]
        cuts = axes.cuts(found, loops[d]) if size > lanes else []
        if cuts and d < of_rows:
            continue
        width = even_width(size, lanes, lanes * _unroll_factor(job, math.prod(sizes), found, loops[d]))
        period = max((axes.period_of(offset, loops[d], lanes) for offset in found.offsets), default=0)
        nest = Nest(sizes, {d: max(width, period)}, cuts, rows, keeps_step=bool(period))
        yield Vectorisation(axes.vector_cost(found, stores, loops[d], lanes), nest)
        for outer in range(first, d):
            if tile := _tile(sizes, at, found, stores, lanes, outer, d):
                yield Vectorisation(tile.cost, replace(tile.nest, rows=rows))


def _unroll_factor(job: Job, elements: int, found: Accesses, var: Var) -> int:
    """A math function is one long chain of dependent instructions, so several must be in flight at once."""
    if job.is_tight and not has_shuffles(found, var):
        return tuning.TIGHT_LOOP_VECTORS
    if elements < tuning.LOOP_FEW_ELEMENTS or has_shuffles(found, var):
        return 1
    return 4 if found.size in tuning.LOOP_MIDDLING_BODY and elements >= tuning.LOOP_MANY_ELEMENTS else 2


def has_shuffles(found: Accesses, var: Var) -> bool:
    """Shuffles and gathers fill the processor's pipeline by themselves, and are slow to compile."""
    return any(axes.stride_along(offset, var, True) not in (0, 1) for offset in found.offsets)


def even_width(size: int, lanes: int, widest: int) -> int:
    """A width of whole registers that covers an axis in equal trips, with little to spare."""
    if size <= widest:
        return size
    return round_up(ceil_div(size, ceil_div(size, widest)), lanes)


def _tile(
    sizes: Dims, at: MultiIndex, found: Accesses, stores: Sequence[Index], lanes: int, outer: int, inner: int
) -> Vectorisation | None:
    """Two vector axes: a square to transpose in registers, or a very short axis with the next one out."""
    side = min(lanes, tuning.TRANSPOSE_MOST_SIDE)
    is_square = min(sizes[outer], sizes[inner]) >= side >= 4
    if not is_square and (sizes[inner] >= lanes or sizes[inner] > 4):
        return None
    (across,), (along,) = at[outer].variables, at[inner].variables
    height, width = (side, side) if is_square else (min(lanes, sizes[outer]), sizes[inner])
    registers = math.ceil(height * width / lanes)
    cost, transposes = found.work * registers + 1, False
    for offset, count in (found.offsets + Counter(stores)).items():
        down, right = offset.stride(across), axes.stride_along(offset, along, not is_square)
        if down is None or right is None:
            each = 2.0 * height * width
        elif is_square and down == 1 and abs(right) >= side:
            each, transposes = side * (1 + math.log2(side)), True
        elif is_square:
            each = side * axes.access_cost(right, side)
        else:
            span = abs(down) * (height - 1) + abs(right) * (width - 1) + 1
            each = registers if (down, right) == (width, 1) else min(span / lanes + 2 * registers, 1.5 * height * width)
        cost += each * repeats([offset]) * count
    if is_square and not transposes:
        return None
    return Vectorisation(cost / (height * width), Nest(sizes, {outer: height, inner: width}))


def strip_mined(nest: Nest, at: MultiIndex, found: Accesses, job: Job) -> Nest:
    """Outer loops that come back for the rest of a strided load's cache lines do so for a block at a time."""
    if len(nest.widths) != 1 or nest.cuts or nest.rows or nest.keeps_step:
        return nest
    ((d, width),), loops = nest.widths.items(), axes.variables(at)
    for load in found.loads:
        *outer, step = (abs(load.offset.stride(var) or 0) for var in loops[: d + 1])
        first = next((e for e, stride in enumerate(outer) if 0 < stride < step), None)
        touched = nest.sizes[d] * min(step * load.parameter.dtype.itemsize, _CACHE_LINE)
        if first is not None and touched > 2 * job.target.l1_bytes and width < tuning.TRANSPOSE_BLOCK:
            order = [*range(first), d, *range(first, d), *range(d + 1, len(loops))]
            return replace(nest.interchanged(order), blocks={first: tuning.TRANSPOSE_BLOCK // width})
    return nest


def cache_blocked(nest: Nest, itemsize: int) -> Nest:
    """Loop tiling for a transpose, which then reads a long run of each row of its input before it moves on."""
    if len(nest.widths) < 2 or len(set(nest.widths.values())) > 1 or nest.rows:
        return nest
    row_bytes = math.prod(nest.sizes[min(nest.widths) + 1 :]) * itemsize
    is_aliasing = row_bytes % (tuning.TRANSPOSE_ALIASING * max(itemsize, 2)) == 0
    if itemsize >= 4 and math.prod(nest.sizes) * itemsize > tuning.TRANSPOSE_BEYOND_CACHE_BYTES:
        limits = [(2 if is_aliasing else 4) * tuning.TRANSPOSE_BLOCK] * 2
    elif is_aliasing:  # a line that was left half written would be evicted
        limits = [4 * _CACHE_LINE // itemsize, 2 * _CACHE_LINE // itemsize]
    else:  # a tile of narrow elements has so many rows that more than a line of each would overflow the cache's sets
        limits = [tuning.TRANSPOSE_BLOCK if itemsize >= 4 else _CACHE_LINE // itemsize]
    blocks = {}
    for (d, width), limit in zip(nest.widths.items(), limits):
        size = nest.sizes[d]
        blocks[d] = even_width(size, width, max(min(limit, size - size % width), width)) // width
    return replace(nest, blocks={d: count for d, count in blocks.items() if count > 1})
