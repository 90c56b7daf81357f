"""The scan emitter (prefix sums). A thread group scans a line tile by tile, with a carry.

A long line is cut into chunks, and done by reduce-then-scan: a first kernel finds the chunks' totals.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate as running

from hlow.backends.gpu.emitters.coalescing import widest_lanes
from hlow.backends.gpu.emitters.partial_reductions import accumulate, parts_in_use
from hlow.backends.gpu.emitters.strategy import Frame, Job, Phase, Strategy, below
from hlow.backends.gpu.emitters.thread_groups import ThreadGroup, choose
from hlow.backends.gpu.tuning import SCAN_MIN_CHUNK_TILES, SERIAL_SCAN_LENGTH
from hlow.codegen.arrays import load_all, store_all
from hlow.codegen.associative import Scan, Values
from hlow.codegen.indices import between, counting, holds, lane_indices, value_of
from hlow.indexing import ZERO, Index, delinearize
from hlow.indexing.maps import Bound
from hlow.indexing.rounding import ceil_div, power_above
from hlow.ir import Node, Shape
from hlow.ir.records import dataclass
from hlow.llvm import shuffles
from hlow.llvm.builder import Variables


def strategy(job: Job, hero: Node) -> Strategy:
    scan = Scan(hero)
    lines = scan.lines
    is_serial = lines.length <= SERIAL_SCAN_LENGTH or lines.stride >= job.target.warp_size
    lanes = widest_lanes(job, 4, lines.length) if lines.stride == 1 and not is_serial else 1
    group_size = 1 if is_serial else min(job.tuning.threads, power_above(lines.length // lanes))
    tiles = ceil_div(lines.length, group_size * lanes)
    # Chunks make work for an idle device, and keep a sum's chain of roundings short.
    wanted = max(job.target.wave // (lines.count * group_size), math.isqrt(tiles) // SCAN_MIN_CHUNK_TILES)
    chunk_tiles = ceil_div(tiles, max(1, min(wanted, tiles // SCAN_MIN_CHUNK_TILES, job.tuning.scan_chunks)))
    tiled = _TiledScan(job, scan, group_size, lanes, chunk_tiles, ceil_div(tiles, chunk_tiles))
    if tiled.chunks == 1:
        return Strategy("scan", [tiled.phase(is_last=True)])
    totals = [Shape(dtype, (tiled.chunks - 1, lines.count)) for dtype in scan.dtypes]
    return Strategy("chunked scan", [tiled.phase(is_last=False), tiled.phase(is_last=True)], totals)


@dataclass(frozen=True)
class _TiledScan:
    job: Job
    scan: Scan
    group_size: int
    lanes: int
    chunk_tiles: int
    chunks: int

    def phase(self, *, is_last: bool) -> Phase:
        chunks = self.chunks if is_last else self.chunks - 1
        grid = chunks, self.scan.lines.count
        count = math.prod(grid)
        emit_chunk = self._scan_chunk if is_last else self._total_chunk
        threads = min(self.job.tuning.threads, max(self.job.target.warp_size, power_above(count * self.group_size)))
        tiles = ceil_div(count * self.group_size, threads)

        def emit(frame: Frame) -> None:
            group = ThreadGroup(frame.thread, self.group_size)
            with frame.tiles(tiles) as tile:
                # A group with nothing to do repeats the last one's work, for the barriers' sake, and stores nothing.
                task = tile * (threads // self.group_size) + group.number
                chunk, line = delinearize(task.clamp(0, count - 1), grid)
                emit_chunk(frame, group, chunk, line, Bound(task, 0, count - 1))

        return Phase(emit, threads, self.job.blocks_for(tiles, threads))

    def _total_chunk(self, frame: Frame, group: ThreadGroup, chunk: Index, line: Index, is_real: Bound) -> None:
        k, e, scan = frame.k, frame.element, self.scan
        length = self.chunk_tiles * self.group_size * self.lanes

        def read(i: Index) -> Values:
            return scan.read(e, scan.index(line, chunk * length + i))

        totals = Variables(k, scan.initial(e))
        accumulate(e, scan, totals, read, length, group.rank, self.lanes)
        count = Index.of(parts_in_use(scan, length // self.lanes, self.group_size))
        values = group.reduce(totals.get(), partial(scan.combine, e), count)
        with k.when(holds(k, [is_real, Bound(group.rank, 0, 0)])):
            store_all(frame.scratch, (chunk, line), values)

    def _scan_chunk(self, frame: Frame, group: ThreadGroup, chunk: Index, line: Index, is_real: Bound) -> None:
        k, e, scan, (lane,) = frame.k, frame.element, self.scan, lane_indices(self.lanes)
        combine, runs = partial(scan.combine, e), scan.lines.length // self.lanes
        carry = self._carry_into(frame, chunk, line)
        with counting(k, 0, self.chunk_tiles) as i:
            tile = chunk * self.chunk_tiles + i
            run = tile * self.group_size + group.rank
            values = scan.read(e, scan.index(line, run.clamp(0, runs - 1) * self.lanes + lane))
            own: Sequence[Values] = list(running(([x.lane(n) for x in values] for n in range(self.lanes)), combine))
            before, total = group.scan(own[-1], combine)
            earlier = carry.get()
            before = choose(k, tile - 1, choose(k, group.rank - 1, combine(earlier, before), earlier), before)
            carry.set(choose(k, tile - 1, combine(earlier, total), total))
            values = [shuffles.join(each) for each in zip(*own)]
            values = choose(k, run - 1, combine(before, values), values)
            with k.when(holds(k, [is_real])), below(k, run, runs) as run:
                scan.store(e, frame.outputs, line, run * self.lanes + lane, values)

    def _carry_into(self, frame: Frame, chunk: Index, line: Index) -> Variables:
        """The total of the chunks before this one; anything, if there are none."""
        k, e = frame.k, frame.element
        carry = Variables(k, load_all(frame.scratch, ZERO, line) or self.scan.initial(e))
        if self.chunks > 2:
            with between(k, 1, value_of(k, chunk), self.chunks - 1) as earlier:
                carry.set(self.scan.combine(e, carry.get(), load_all(frame.scratch, earlier, line)))
        return carry
