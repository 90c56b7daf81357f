"""Bitonic sort, for any comparator. Every compare-exchange puts the lesser first, so a line needs no padding.

Level n merges runs into runs of 2^n: its first stage pairs each element with its mirror image in the run, and the
others pair elements ever less far apart. Stages that stay within a tile run in shared memory, in one kernel.
Each element carries its original index, which breaks ties and so makes the sort stable.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from hlow.backends.gpu.dialects.thread import ALIGNMENT
from hlow.backends.gpu.emitters.orderings import ByOrigin, Ordering, Packed
from hlow.backends.gpu.emitters.strategy import Frame, Job, Phase, Strategy, below, grid_stride, striding
from hlow.codegen.arrays import Buffer, load_all, store_all
from hlow.codegen.indices import as_index, holds, value_of
from hlow.indexing import Index, MultiIndex, delinearize
from hlow.indexing.maps import Bound
from hlow.indexing.rounding import ceil_div, power_above, power_below
from hlow.ir import Shape
from hlow.ir.dtypes import S32
from hlow.llvm.values import Value


class _Stage(NamedTuple):
    distance: Value  # a pair's first index has this bit clear
    mask: Value  # and its second differs by these bits


def strategy(job: Job, ordering: Ordering) -> Strategy:
    network = _Network(job, Packed(ordering) if 0 < ordering.key_bits <= 32 else ByOrigin(ordering))
    levels, tile_levels = (power_above(n).bit_length() - 1 for n in (ordering.length, network.tile))
    if levels <= tile_levels:
        return Strategy("bitonic sort", [network.in_tiles(is_first=True, is_last=True)])
    phases = [network.in_tiles(is_first=True, is_last=False)]
    across = network.across_tiles()
    finishing = network.in_tiles(is_first=False, is_last=False)
    for level in range(tile_levels + 1, levels + 1):
        for distance in (1 << n for n in reversed(range(tile_levels, level))):
            mask = 2 * distance - 1 if distance == 1 << (level - 1) else distance
            phases.append(across.launched_with(distance, mask))
        phases.append(finishing if level < levels else network.in_tiles(is_first=False, is_last=True))
    records = [Shape(dtype, (ordering.lines, ordering.length)) for dtype in network.ordering.dtypes]
    return Strategy("tiled bitonic sort", phases, records)


class _Network:
    def __init__(self, job: Job, ordering: ByOrigin) -> None:
        self.job, self.ordering = job, ordering
        sizes = [dtype.itemsize for dtype in ordering.dtypes]
        room = power_below((job.target.shared_bytes - ALIGNMENT * len(sizes)) // sum(sizes))
        self.tile = max(2, min(power_above(ordering.length), job.tuning.sort_tile, room))
        self.lines = min(max(1, min(2 * job.tuning.threads, room) // self.tile), ordering.lines)  # to a block
        self.grid = ceil_div(ordering.lines, self.lines), ceil_div(ordering.length, self.tile)

    def _stored(self, frame: Frame) -> Sequence[Buffer]:
        """The records, between kernels. Any further scratch is the ordering's own."""
        return frame.scratch[: len(self.ordering.dtypes)]

    def across_tiles(self) -> Phase:
        """One stage, in global memory. Its numbers are a `_Stage`."""
        lines, length = self.ordering.lines, self.ordering.length

        def emit(frame: Frame, number: Index) -> None:
            at = delinearize(number, (lines, power_above(length) // 2))
            self._exchange(frame, self._stored(frame), at, Index.of(length), _Stage(*frame.numbers))

        return grid_stride(self.job, lines * power_above(length) // 2, emit)

    def in_tiles(self, *, is_first: bool, is_last: bool) -> Phase:
        """At first, all the levels that fit a tile; later, the end of one level."""
        threads = min(self.lines * self.tile // 2, self.job.tuning.sort_threads)
        emit = partial(self._emit_tiles, is_first=is_first, is_last=is_last)
        return Phase(emit, threads, self.job.blocks_for(self.grid[0] * self.grid[1], threads))

    def _emit_tiles(self, frame: Frame, is_first: bool, is_last: bool) -> None:
        ordering, stored = self.ordering, self._stored(frame)
        arrays = [frame.thread.shared(Shape(dtype, (self.lines, self.tile))) for dtype in ordering.dtypes]
        with frame.tiles(self.grid[0] * self.grid[1]) as number:
            top, left = (i * n for i, n in zip(delinearize(number, self.grid), (self.lines, self.tile)))
            with self._cells(frame, top, left, ordering.length) as (at, line, i):
                store_all(arrays, at, ordering.read(frame, line, i) if is_first else load_all(stored, line, i))
            self._emit_stages(frame, arrays, top, ordering.length - left, is_first)
            with self._cells(frame, top, left, ordering.kept if is_last else ordering.length) as (at, line, i):
                if is_last:
                    ordering.write(frame, line, i, load_all(arrays, *at))
                else:
                    store_all(stored, (line, i), load_all(arrays, *at))

    @contextmanager
    def _cells(self, frame: Frame, top: Index, left: Index, length: int) -> Iterator[tuple[MultiIndex, Index, Index]]:
        """Visit a tile: each cell's index in it, its line, and its index in that. Ends with a barrier."""
        k, thread = frame.k, frame.thread
        with striding(k, thread.id, self.lines * self.tile, thread.threads) as cell:
            at = delinearize(cell, (self.lines, self.tile))
            with below(k, top + at[0], self.ordering.lines) as line, below(k, left + at[1], length) as i:
                yield at, line, i
        thread.barrier()

    def _emit_stages(self, frame: Frame, arrays: Sequence[Buffer], top: Index, count: Index, is_first: bool) -> None:
        k, thread, levels = frame.k, frame.thread, self.tile.bit_length() - 1
        with k.loop(k.constant(1 if is_first else levels, S32), levels + 1) as level, k.loop(0, level) as number:
            distance = 1 << (level - 1 - number)
            stage = _Stage(distance, k.select(number.eq(0), 2 * distance - 1, distance) if is_first else distance)
            with striding(k, thread.id, self.lines * self.tile // 2, thread.threads) as cell:
                at = delinearize(cell, (self.lines, self.tile // 2))
                with k.when(holds(k, [Bound(top + at[0], 0, self.ordering.lines - 1)])):
                    self._exchange(frame, arrays, at, count, stage)
            thread.barrier()

    def _exchange(self, frame: Frame, arrays: Sequence[Buffer], at: MultiIndex, count: Index, stage: _Stage) -> None:
        """Order a pair, given by its line and its number, if it lies among the line's first `count` records."""
        k, line, pair = frame.k, at[0], value_of(frame.k, at[1], S32)
        low = pair + (pair & -stage.distance)
        with k.when((low ^ stage.mask) < value_of(k, count, S32)):
            first, second = ((line, as_index(i, 0, arrays[0].shape.dims[1] - 1)) for i in (low, low ^ stage.mask))
            x, y = load_all(arrays, *first), load_all(arrays, *second)
            with k.when(self.ordering.comes_first(frame, y, x)):
                store_all(arrays, first, y)
                store_all(arrays, second, x)
