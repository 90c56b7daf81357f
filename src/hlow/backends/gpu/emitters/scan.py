"""Running totals. A team walks along a line tile by tile; a long line is cut into chunks, whose totals come first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate as running

from hlow.backends.gpu.emitters.coalescing import widest_lanes
from hlow.backends.gpu.emitters.folds import accumulate, parts_in_use
from hlow.backends.gpu.emitters.strategy import Frame, Job, Phase, Strategy, below, between, load_all, store_all
from hlow.backends.gpu.emitters.thread_groups import Running, ThreadGroup, choose
from hlow.codegen.associative import Scan, Values
from hlow.codegen.indices import counting, holds, lane_indices, value_of
from hlow.indexing import ZERO, Index, delinearize
from hlow.indexing.maps import Bound
from hlow.indexing.rounding import ceil_div, power_above
from hlow.ir import Node, Shape
from hlow.llvm import shuffles

_SHORT = 16  # a thread scans a line of this length alone
_LEAST_CHUNK = 8  # tiles


def strategy(job: Job, hero: Node) -> Strategy:
    scan = Scan(hero)
    lines = scan.lines
    is_alone = lines.length <= _SHORT or lines.stride >= job.target.warp_size
    lanes = widest_lanes(job, 4, lines.length) if lines.stride == 1 and not is_alone else 1
    team = 1 if is_alone else min(job.tuning.threads, power_above(lines.length // lanes))
    tiles = ceil_div(lines.length, team * lanes)
    # Chunks make work for an idle device, and keep a sum's chain of roundings short.
    wanted = max(job.target.wave // (lines.count * team), math.isqrt(tiles) // _LEAST_CHUNK)
    chunk_tiles = ceil_div(tiles, max(1, min(wanted, tiles // _LEAST_CHUNK, job.tuning.scan_chunks)))
    walk = _Walk(job, scan, team, lanes, chunk_tiles, ceil_div(tiles, chunk_tiles))
    if walk.chunks == 1:
        return Strategy("scan", [walk.phase(is_last=True)])
    totals = [Shape(dtype, (walk.chunks - 1, lines.count)) for dtype in scan.dtypes]
    return Strategy("chunked scan", [walk.phase(is_last=False), walk.phase(is_last=True)], totals)


@dataclass(frozen=True)
class _Walk:
    job: Job
    scan: Scan
    team: int
    lanes: int
    chunk_tiles: int
    chunks: int

    def phase(self, *, is_last: bool) -> Phase:
        grid = self.chunks if is_last else self.chunks - 1, self.scan.lines.count
        count, emit_chunk = math.prod(grid), self._scan_chunk if is_last else self._total_chunk
        threads = min(self.job.tuning.threads, max(self.job.target.warp_size, power_above(count * self.team)))
        tiles = ceil_div(count * self.team, threads)

        def emit(frame: Frame) -> None:
            team = ThreadGroup(frame.thread, self.team)
            with frame.tiles(tiles) as tile:
                # A team with nothing to do repeats the last one's work, for the barriers' sake, and stores nothing.
                task = tile * (threads // self.team) + team.number
                chunk, line = delinearize(task.clamp(0, count - 1), grid)
                emit_chunk(frame, team, chunk, line, Bound(task, 0, count - 1))

        return Phase(emit, threads, self.job.blocks_for(tiles, threads))

    def _total_chunk(self, frame: Frame, team: ThreadGroup, chunk: Index, line: Index, is_real: Bound) -> None:
        k, e, scan, steps = frame.k, frame.element, self.scan, self.chunk_tiles * self.team * self.lanes

        def read(step: Index) -> Values:
            return scan.read(e, scan.index(line, chunk * steps + step))

        totals = Running(k, scan.initial(e))
        accumulate(e, scan, totals, read, steps, team.rank, self.lanes)
        count = Index.of(parts_in_use(scan, steps // self.lanes, self.team))
        values = team.reduce(totals.get(), partial(scan.combine, e), count)
        with k.when(holds(k, [is_real, Bound(team.rank, 0, 0)])):
            store_all(frame.scratch, (chunk, line), values)

    def _scan_chunk(self, frame: Frame, team: ThreadGroup, chunk: Index, line: Index, is_real: Bound) -> None:
        k, e, scan, (lane,) = frame.k, frame.element, self.scan, lane_indices(self.lanes)
        combine, runs = partial(scan.combine, e), scan.lines.length // self.lanes
        carry = self._carry_into(frame, chunk, line)
        with counting(k, 0, self.chunk_tiles) as i:
            tile = chunk * self.chunk_tiles + i
            run = tile * self.team + team.rank
            values = scan.read(e, scan.index(line, run.clamp(0, runs - 1) * self.lanes + lane))
            own: Sequence[Values] = list(running(([x.lane(n) for x in values] for n in range(self.lanes)), combine))
            before, total = team.scan(own[-1], combine)
            earlier = carry.get()
            before = choose(k, tile - 1, choose(k, team.rank - 1, combine(earlier, before), earlier), before)
            carry.set(choose(k, tile - 1, combine(earlier, total), total))
            values = [shuffles.join(each) for each in zip(*own)]
            values = choose(k, run - 1, combine(before, values), values)
            with k.when(holds(k, [is_real])), below(k, run, runs) as run:
                scan.store(e, frame.outputs, line, run * self.lanes + lane, values)

    def _carry_into(self, frame: Frame, chunk: Index, line: Index) -> Running:
        """The total of the chunks before this one; anything, if there are none."""
        k, e = frame.k, frame.element
        carry = Running(k, load_all(frame.scratch, ZERO, line) or self.scan.initial(e))
        if self.chunks > 2:
            with between(k, 1, value_of(k, chunk), self.chunks - 1) as earlier:
                carry.set(self.scan.combine(e, carry.get(), load_all(frame.scratch, earlier, line)))
        return carry
