"""Scans (prefix sums): running totals along an axis, under any associative reducer.

A long line goes in blocks: an element's total is that of the blocks before it, joined with the total within its own.
That bounds a float sum's error, and gives the same bits whether blocks are done in turn or by several threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.lines import units, vectors
from hlow.backends.cpu.emitters.strategy import Frame, Job, Phase, Strategy
from hlow.buffers.alignment import aligned
from hlow.codegen.arrays import Buffer, load_all, store_all
from hlow.codegen.associative import Scan, Values
from hlow.codegen.indices import counting, lanes_of, value_of
from hlow.indexing import Index
from hlow.indexing.rounding import ceil_div, round_up
from hlow.ir import Node, Shape
from hlow.ir.dtypes import PRED, S64
from hlow.llvm import shuffles
from hlow.llvm.builder import Variables
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value


def strategy(job: Job, hero: Node) -> Strategy:
    scan = _Scan(hero, job)
    lines, width = scan.lines, scan.lines.stride
    cost = 4 * len(scan.inputs) * len(hero.attrs["to_apply"].nodes) / scan.lanes
    if width > 1:
        return _across_lanes(scan, width, cost, job.threads)
    block = scan.lanes * _block_steps(ceil_div(lines.length, scan.lanes))
    is_long = lines.count < tuning.SCAN_ENOUGH_LINES and lines.length >= tuning.SCAN_LEAST_SHARED_LINE
    # Threads read a line twice to share it.
    leaves_threads_idle = 2 * lines.count < job.threads and lines.length * cost >= tuning.SCAN_WORTH_SHARING
    if is_long or (leaves_threads_idle and lines.length > block):
        return _reduce_then_scan(scan, block, cost)
    return Strategy("scan", [Phase(partial(_whole_lines, scan, block), lines.count, lines.length * cost)])


def _block_steps(steps: int) -> int:
    return max(tuning.SCAN_LEAST_BLOCK, math.isqrt(steps))


class _Scan(Scan):
    def __init__(self, node: Node, job: Job) -> None:
        super().__init__(node)
        self.lanes = min(tuning.SCAN_MOST_LANES, *map(job.target.lanes, self.dtypes))

    def step(self, frame: Frame, line: Index, step: Index) -> Values:
        return [x.splat(lanes_of(line, step)) for x in self.read(frame.element, self.index(line, step))]

    def write(self, frame: Frame, line: Index, step: Index, totals: Values) -> None:
        self.store(frame.element, frame.outputs, line, step, totals)

    def onto(self, frame: Frame, exists: Value, earlier: Values, later: Values) -> Values:
        """`later`, joined on to what came earlier, if anything did."""
        results = Variables(frame.k, later)
        with frame.k.when(exists):
            results.set(self.combine(frame.element, earlier, later))
        return results.get()

    def within_vector(self, frame: Frame, values: Values) -> Values:
        """Sklansky's network: in groups of doubling size, the upper half joins on to the end of the lower."""
        k, lanes = frame.k, values[0].lanes
        for half in [1 << level for level in range((lanes - 1).bit_length())]:
            ends = [min(i // (2 * half) * 2 * half + half - 1, lanes - 1) for i in range(lanes)]
            joined = self.combine(frame.element, [shuffles.shuffle(x, None, ends) for x in values], values)
            is_upper = k.vector([i & half for i in range(lanes)], PRED)
            values = [k.select(is_upper, new, old) for new, old in zip(joined, values)]
        return values

    def scratch_bytes(self, size: int) -> int:
        return len(self.dtypes) * aligned(8 * size)

    def scratch(self, pointer: Pointer, *dims: int) -> list[Buffer]:
        """An array of totals for each input."""
        stride = aligned(8 * math.prod(dims))
        return [Buffer(pointer.at(i * stride), Shape(dtype, dims)) for i, dtype in enumerate(self.dtypes)]


def _run_block(
    scan: _Scan, frame: Frame, line: Index, start: Value, size: int, use: Callable[[Index, Values], None] | None
) -> Values:
    """Hand on the running totals within a block, and return the last."""
    k = frame.k
    carries = Variables(k, [k.poison(dtype, scan.lanes) for dtype in scan.dtypes])
    for step in vectors(k, start, start + size, scan.lines.length, scan.lanes):
        values = scan.within_vector(frame, scan.step(frame, line, step))
        count = values[0].lanes
        carry = carries.get()
        has_carry = value_of(k, step.partition(lambda atom: lanes_of(atom) > 1)[1]) > start
        # The carry has a join of its own, so that no shuffle lies on the chain from one vector to the next.
        ends = [x.lane(count - 1).splat(scan.lanes) for x in values]
        carries.set(scan.onto(frame, has_carry, carry, ends))
        if use:
            use(step, scan.onto(frame, has_carry, [shuffles.part(x, 0, count) for x in carry], values))
    return [x.lane(0) for x in carries.get()]


def _write_block(scan: _Scan, frame: Frame, line: Index, start: Value, size: int, before: Values) -> Values:
    def write(step: Index, totals: Values) -> None:
        scan.write(frame, line, step, scan.onto(frame, start > 0, before, totals))

    return _run_block(scan, frame, line, start, size, write)


def _whole_lines(scan: _Scan, block: int, frame: Frame) -> None:
    k, length = frame.k, scan.lines.length
    for (line,) in units(frame, scan.lines.count):
        if length <= block:
            _run_block(scan, frame, line, k.constant(0, S64), block, partial(scan.write, frame, line))
            continue
        totals = Variables(k, map(k.poison, scan.dtypes))
        with k.loop(0, length, block) as start:
            before = totals.get()
            own = _write_block(scan, frame, line, start, block, before)
            totals.set(scan.onto(frame, start > 0, before, own))


def _reduce_then_scan(scan: _Scan, block: int, cost: float) -> Strategy:
    """Find each block's total, scan those, and then scan each block from the total before it."""
    grid = scan.lines.count, ceil_div(scan.lines.length, block)

    def reduce_blocks(frame: Frame) -> None:
        for line, i in units(frame, *grid):
            own = _run_block(scan, frame, line, value_of(frame.k, i * block), block, None)
            store_all(scan.scratch(frame.shared, *grid), (line, i), own)

    def scan_totals(frame: Frame) -> None:
        totals = scan.scratch(frame.shared, *grid)
        for (line,) in units(frame, grid[0]):
            with counting(frame.k, 1, grid[1]) as i:
                before, own = load_all(totals, line, i - 1), load_all(totals, line, i)
                store_all(totals, (line, i), scan.combine(frame.element, before, own))

    def scan_blocks(frame: Frame) -> None:
        for line, i in units(frame, *grid):
            before = load_all(scan.scratch(frame.shared, *grid), line, (i - 1).clamp(0, grid[1] - 1))
            _write_block(scan, frame, line, value_of(frame.k, i * block), block, before)

    blocks = math.prod(grid)
    phases = [
        Phase(reduce_blocks, blocks, block * cost),
        Phase(scan_totals, grid[0]),
        Phase(scan_blocks, blocks, block * cost),
    ]
    return Strategy("scan in blocks", phases, shared_bytes=scan.scratch_bytes(blocks))


def _across_lanes(scan: _Scan, width: int, cost: float, threads: int) -> Strategy:
    """Neighbouring lines, of which there are `width`, take a lane each."""
    length, block = scan.lines.length, _block_steps(scan.lines.length)
    share = max(ceil_div(scan.lines.count, threads), tuning.SCAN_LEAST_STRIP)
    strip = round_up(min(tuning.SCAN_STRIP, width, share), scan.lanes)
    grid = scan.lines.count // width, ceil_div(width, strip)

    def emit(frame: Frame) -> None:
        k, totals = frame.k, scan.scratch(frame.local, 2, strip)
        for outer, which in units(frame, *grid):
            start = value_of(k, which * strip)
            with counting(k, 0, length) as step:
                place = value_of(k, step % block)
                for inner in vectors(k, start, start + strip, width, scan.lanes):
                    line, own, before = outer * width + inner, (0, inner % strip), (1, inner % strip)
                    values = scan.onto(frame, place > 0, load_all(totals, *own), scan.step(frame, line, step))
                    store_all(totals, own, values)
                    if length > block:
                        values = scan.onto(frame, value_of(k, step) >= block, load_all(totals, *before), values)
                        with k.when(place.eq(block - 1), rarely=True):
                            store_all(totals, before, values)
                    scan.write(frame, line, step, values)

    phase = Phase(emit, math.prod(grid), length * strip * cost)
    return Strategy("scan across lanes", [phase], local_bytes=scan.scratch_bytes(2 * strip))
