"""Loop fusions around one long reduction: a team of threads makes each element, and its first member the epilogue.

In a row reduction the steps are neighbours in memory, and so are a team's members. In a column reduction the results
are, so the threads start out across the columns, and pass through a tile in shared memory to meet their teams.
Too few results to fill the device are each split among blocks, which meet in a second kernel or in atomics.

A result as large as the reduction's input is a side output: it is stored on the way, as the input is read.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

from hlow.analysis.accesses import fresh_index, trace
from hlow.backends.gpu.dialects import ALIGNMENT
from hlow.backends.gpu.emitters.atomics import combine_atomically
from hlow.backends.gpu.emitters.coalescing import bytes_along, widest_lanes
from hlow.backends.gpu.emitters.folds import accumulate, parts_in_use
from hlow.backends.gpu.emitters.strategy import (
    Frame,
    Job,
    Phase,
    Strategy,
    below,
    cost_of,
    grid_stride,
    load_all,
    row_length,
)
from hlow.backends.gpu.emitters.thread_groups import Running, ThreadGroup
from hlow.codegen.associative import AssociativeReducer, Values
from hlow.codegen.indices import holds, lane_indices
from hlow.indexing import Index, MultiIndex, delinearize, linearize, maps
from hlow.indexing.maps import Bound, Choice
from hlow.indexing.rounding import ceil_div, power_above, power_below
from hlow.ir import Node, Shape

_TILE_WIDTH = 32
_LEAST_SHARE = 2  # steps to a thread of a reduction that is split
_LONGEST_CHAIN = 1024  # steps that one thread adds up; rounding errors grow with it
_MOST_SPLITS = 1024
_CHEAP = 40  # instructions; little enough to fit the registers that a block of 1024 threads leaves each


@dataclass(frozen=True)
class Layout:
    by_column: bool
    team: int  # threads to a result, in one block
    teams: int  # to a block
    lanes: int  # neighbours to a thread: results if by column, else steps
    splits: int = 1  # blocks to a result

    @property
    def threads(self) -> int:
        return self.team * self.teams

    @property
    def result_lanes(self) -> int:
        return self.lanes if self.by_column else 1

    @property
    def step_lanes(self) -> int:
        return 1 if self.by_column else self.lanes


def strategy(job: Job, node: Node, *, is_transposed: bool = False) -> Strategy:
    """If `is_transposed`, the fusion's one result is a transpose of an array that is aligned with the reduction."""
    reduction = Reduction(job, node, is_transposed)
    fold, layout = reduction.fold, reduction.choose_layout()
    name = "column reduce" if layout.by_column else "row reduce"
    tile = (layout.threads + layout.team) * layout.by_column
    shared = (tile + layout.threads // job.target.warp_size + ALIGNMENT) * reduction.itemsize * layout.result_lanes
    if layout.splits == 1:
        return Strategy(name, [reduction.phase(layout)], shared_bytes=shared)
    if reduction.suits_atomics:
        start = grid_stride(
            job, reduction.count, lambda frame, i: frame.outputs[0].store(i, *fold.initial(frame.element))
        )
        return Strategy(f"{name} with atomics", [start, reduction.phase(layout)])
    partials = [Shape(dtype, (reduction.count, layout.splits)) for dtype in fold.dtypes]
    return Strategy(f"{name} in two stages", [reduction.phase(layout), reduction.second_stage(layout)], partials)


class Reduction:
    def __init__(self, job: Job, node: Node, is_transposed: bool = False) -> None:
        self.job, self.node, self.fold, self.is_transposed = job, node, AssociativeReducer(node), is_transposed
        self.dims = next(node.type.leaves()).dims
        self.count = math.prod(self.dims)
        self.sizes = maps.reduced_sizes(node)  # of the axes that the steps run over
        self.length = math.prod(self.sizes)
        self.itemsize = sum(dtype.itemsize for dtype in self.fold.dtypes)

    def position(self, offset: Index, step: Index) -> MultiIndex:
        """Where in the inputs one step of a result lies."""
        choice = maps.reduced(self.node, delinearize(offset, self.dims), delinearize(step, self.sizes))
        assert choice is not None
        return choice.at

    @property
    def suits_atomics(self) -> bool:
        """Whether order cannot matter, there is no epilogue, and the result cannot be overwriting an input."""
        fusion = self.job.fusion
        is_apart = all(x.shape.size != self.count for x in fusion.parameters)
        return fusion.results == (self.node,) and bool(self.fold.ops) and not self.node.dtype.is_float and is_apart

    # Choosing a layout.

    def choose_layout(self) -> Layout:
        result, step = fresh_index((self.count, self.length))
        position = self.position(result, step)
        loads = trace(self.job.fusion, [Choice(x, position) for x in self.fold.inputs]).loads
        layout = self._by_column() if bytes_along(loads, result) > bytes_along(loads, step) else self._by_row()
        split = replace(layout, splits=self._splits(layout))
        return replace(layout, splits=ceil_div(self._parts(split), layout.team))

    def _splits(self, layout: Layout) -> int:
        """Enough to fill an idle device, and to keep each thread's chain of roundings short."""
        tuning, wave = self.job.tuning, self.job.target.wave
        steps = self.length // layout.step_lanes // layout.team
        threads = ceil_div(self.count // layout.result_lanes, layout.teams) * layout.threads
        pays = steps >= tuning.split_steps and 4 * threads <= 3 * wave
        filling = min(tuning.split_waves * wave // threads, steps // _LEAST_SHARE) if pays else 1
        return min(max(filling, ceil_div(steps, _LONGEST_CHAIN), 1), _MOST_SPLITS)

    def _by_row(self) -> Layout:
        target, lanes = self.job.target, widest_lanes(self.job, row_length(self.sizes))
        runs = self.length // lanes
        # A warp reads whole lines of memory; more threads are for when there are few rows, or very long ones.
        wanted = max(target.warp_size, target.wave // self.count, runs // _LONGEST_CHAIN)
        team = power_below(min(wanted, self.job.tuning.threads, runs if runs <= 2 * target.warp_size else runs // 2))
        return Layout(False, team, self._teams(team), lanes)

    def _teams(self, team: int) -> int:
        return max(min(self.job.tuning.threads, power_above(self.count * team)), self.job.target.warp_size) // team

    def _by_column(self) -> Layout:
        target = self.job.target
        lanes = min(4, power_below(self.count // _TILE_WIDTH), widest_lanes(self.job, row_length(self.dims)))
        width = min(_TILE_WIDTH, power_above(self.count // lanes))
        is_light = cost_of(self.job.fusion.nodes) * lanes <= _CHEAP and self.itemsize * lanes <= 16
        is_narrow = self.count // lanes * _TILE_WIDTH < target.wave
        threads = target.tuning.column_threads if is_light and is_narrow else target.tuning.threads
        while threads > target.warp_size and 2 * threads * lanes * self.itemsize > target.shared_bytes:
            threads //= 2
        team = min(threads // width, power_below(self.length // 2))
        return Layout(True, team, max(width, target.warp_size // team), lanes)

    def _parts(self, layout: Layout) -> int:
        """How many of the threads that share a result get any steps."""
        return parts_in_use(self.fold, self.length // layout.step_lanes, layout.team * layout.splits)

    # Emitting.

    def phase(self, layout: Layout) -> Phase:
        runs, (lane,) = self.count // layout.result_lanes, lane_indices(layout.result_lanes)
        grid = (ceil_div(runs, layout.teams), layout.splits)

        def emit(frame: Frame) -> None:
            k, team = frame.k, ThreadGroup(frame.thread, layout.team)
            number, rank = (team.number, team.rank)
            if layout.by_column:
                number, rank = frame.thread.id % layout.teams, frame.thread.id // layout.teams
            with frame.tiles(math.prod(grid)) as tile:
                row, split = delinearize(tile, grid)
                totals = Running(k, self.fold.initial(frame.element), layout.result_lanes)
                with below(k, row * layout.teams + number, runs) as run:
                    offset, part = run * layout.result_lanes + lane, split * layout.team + rank
                    self.accumulate(frame, totals, offset, part, layout.step_lanes)
                values = _transposed(frame, team, totals.get(), number, rank) if layout.by_column else totals.get()
                values = self.join(frame, team, values, self._parts(layout) - split * layout.team)
                with (
                    k.when(holds(k, [Bound(team.rank, 0, 0)])),
                    below(k, row * layout.teams + team.number, runs) as run,
                ):
                    self._deliver(frame, run * layout.result_lanes, layout, split, values)

        return Phase(emit, layout.threads, self.job.blocks_for(math.prod(grid), layout.threads))

    def accumulate(self, frame: Frame, totals: Running, offset: Index, part: Index, lanes: int) -> None:
        def read(step: Index) -> Values:
            at, source = self.position(offset, step), self.fold.inputs[0].shape
            values = self.fold.read(frame.element, at)
            frame.store_results(linearize(at, source.dims), source.size)
            return values

        accumulate(frame.element, self.fold, totals, read, self.length, part, lanes)

    def join(self, frame: Frame, team: ThreadGroup, values: Values, count: Index) -> Values:
        return team.reduce(values, lambda x, y: self.fold.combine(frame.element, x, y), count)

    def finish(self, frame: Frame, offset: Index, totals: Values) -> None:
        """Bring in the initial value, just once, and do the epilogue."""
        fold, e = self.fold, frame.element
        frame.assume(self.node, *fold.rounded(fold.combine(e, fold.initial(e), totals)))
        if self.is_transposed:
            (result,) = frame.fusion.results
            at = delinearize(offset, result.operands[0].dims)
            frame.outputs[0][_permuted(at, result)] = e(result.operands[0], at)
        else:
            frame.store_results(offset, self.count)

    def _deliver(self, frame: Frame, first: Index, layout: Layout, split: Index, totals: Values) -> None:
        (lane,) = lane_indices(layout.result_lanes)
        if layout.splits == 1:
            self.finish(frame, first + lane, totals)
        elif self.suits_atomics:
            (op,), (total,) = self.fold.ops, totals
            for i in range(layout.result_lanes):
                combine_atomically(frame.thread, frame.outputs[0], first + i, op, total.lane(i))
        else:
            for array, total in zip(frame.scratch, totals):
                array[first + lane, split] = total

    def second_stage(self, first: Layout) -> Phase:
        size = power_below(
            min(first.splits, self.job.tuning.threads if self.count < self.job.target.multiprocessors else 32)
        )
        teams = self._teams(size)
        tiles = ceil_div(self.count, teams)

        def emit(frame: Frame) -> None:
            k, e, team = frame.k, frame.element, ThreadGroup(frame.thread, size)
            with frame.tiles(tiles) as tile:
                totals, row = Running(k, self.fold.initial(e)), tile * teams + team.number
                with below(k, row, self.count) as i:
                    accumulate(e, self.fold, totals, partial(load_all, frame.scratch, i), first.splits, team.rank)
                values = self.join(frame, team, totals.get(), Index.of(parts_in_use(self.fold, first.splits, size)))
                with k.when(holds(k, [Bound(team.rank, 0, 0)])), below(k, row, self.count) as i:
                    self.finish(frame, i, values)

        return Phase(emit, size * teams, self.job.blocks_for(tiles, size * teams))


def _transposed(frame: Frame, team: ThreadGroup, values: Values, column: Index, rank: Index) -> Values:
    """Hand each thread's totals to its place in its column's team. One more column keeps a team's banks apart."""
    if team.size == 1:
        return values
    lanes, columns = values[0].lanes, frame.thread.threads // team.size
    tiles = [frame.thread.shared(Shape(x.dtype, (lanes, team.size, columns + (columns > 1)))) for x in values]
    (lane,) = lane_indices(lanes)
    for tile, value in zip(tiles, values):
        tile[lane, rank, column] = value
    frame.thread.barrier()
    values = [tile[lane, team.rank, team.number] for tile in tiles]
    frame.thread.barrier()
    return values


def _permuted(at: MultiIndex, transpose: Node) -> MultiIndex:
    return tuple(at[d] for d in transpose.attrs["dimensions"])
