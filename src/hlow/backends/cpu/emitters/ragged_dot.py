"""A ragged dot as a grouped GEMM: each group is a matmul of its own, with a size that is known only at run time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from hlow.analysis.matmuls import Dot, DotOperand
from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.gemm.blocking import Blocking
from hlow.backends.cpu.emitters.gemm.driver import Gemm
from hlow.backends.cpu.emitters.gemm.epilogue import store_sums
from hlow.backends.cpu.emitters.gemm.spans import IndexSpan, each, even_block, vectors
from hlow.backends.cpu.emitters.lines import units
from hlow.backends.cpu.emitters.strategy import Frame, Job, Phase, Strategy
from hlow.codegen.convert import convert
from hlow.codegen.indices import as_index, value_of
from hlow.indexing import ZERO, Index, MultiIndex, delinearize
from hlow.indexing.rounding import ceil_div, round_up
from hlow.ir import Node
from hlow.ir.dtypes import S64
from hlow.llvm.values import Value


def strategy(job: Job, hero: Node) -> Strategy:
    dot = _RaggedDot(hero)
    b = _GroupedBlocking(job, dot)
    gemm = _GroupedGemm(b, dot)
    if dot.is_depth_ragged:
        emit, count, cost = gemm.emit_ragged_depth, dot.batches, b.cost(b.mc, b.nc) / dot.group_count
    else:
        height = min(dot.usual_rows, b.mc)
        emit, count, cost = gemm.emit_ragged_rows, dot.outer_batches, b.cost(height, b.nc) * b.mc / height
    phase = Phase(emit, count * b.row_blocks * b.column_blocks, cost, own_share=b.own_share(dot.usual_rows, b.nc))
    return Strategy("grouped gemm", [phase], local_bytes=gemm.space.nbytes)


class _RaggedDot(Dot):
    """Its batches are all of the first group's, then all of the second's, and so on.

    Along the rows or along K, whichever is ragged, there are `runs` one after another, each with group sizes of its
    own. A run is `length` long, in steps of `inner` for the axes that follow the ragged one.
    """

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        (ragged,), lhs, rhs = node.attrs["lhs_ragged_dims"], self.lhs, self.rhs
        self.is_depth_ragged = ragged in lhs.contracting
        self.sizes = node.operands[2]
        self.group_count, self.outer_batches = self.sizes.dims[-1], self.batches
        self.batches *= self.group_count
        if self.is_depth_ragged:
            pairs = sorted(zip(lhs.contracting, rhs.contracting), key=lambda pair: pair[0] != ragged)
            self.lhs = DotOperand(lhs.node, lhs.batch, [d for d, _ in pairs])
            self.rhs = DotOperand(rhs.node, rhs.batch, [d for _, d in pairs])
        else:
            self.rhs = DotOperand(rhs.node, node.attrs["rhs_group_dims"] + rhs.batch, rhs.contracting)
            self.groups = *self.groups[:2], self.rhs.sizes(self.rhs.free)
            self.columns = self.row_stride = math.prod(self.groups[2])
        self.panel_width = 0
        axes = self.lhs.contracting if self.is_depth_ragged else lhs.free
        place = axes.index(ragged)
        self.runs, self.inner = math.prod(lhs.sizes(axes[:place])), math.prod(lhs.sizes(axes[place + 1 :]))
        self.length = lhs.node.dims[ragged]

    @property
    def usual_rows(self) -> int:
        return self.rows if self.is_depth_ragged else ceil_div(self.length, self.group_count) * self.inner

    def left(self, batch: Index, row: Index, k: Index) -> MultiIndex:
        return super().left(batch % self.outer_batches, row, k)

    def right(self, batch: Index, column: Index, k: Index) -> MultiIndex:
        return super().right(batch % self.outer_batches if self.is_depth_ragged else batch, column, k)

    def result(self, batch: Index, row: Index, column: Index) -> MultiIndex:
        group = (batch // self.outer_batches,) if self.is_depth_ragged else ()
        return group + super().result(batch % self.outer_batches, row, column)


class _GroupedBlocking(Blocking):
    def _looks_ahead(self) -> bool:
        return False  # which block comes next depends on the groups' sizes

    def _split_depth(self) -> int:
        return round_up(self.matmul.depth, self.kc)

    def _choose_mc_nc(self) -> tuple[int, int]:
        """One group may have all the work, so even that one is cut up for the threads."""
        matmul, tile, threads = self.matmul, self.tile, self.job.threads
        tallest, widest = self._largest_block()
        wanted = threads if matmul.is_depth_ragged else threads * tuning.UNITS_PER_THREAD
        least = min(2 * matmul.usual_rows, tuning.GROUPED_LEAST_ROWS)
        mc = min(tallest, round_up(max(ceil_div(matmul.rows, wanted), least), tile.rows))
        across = ceil_div(threads, ceil_div(matmul.rows, mc))
        return mc, even_block(matmul.columns, min(widest, ceil_div(matmul.columns, across)), tile.columns)


class _GroupedGemm(Gemm):
    def __init__(self, blocking: Blocking, dot: _RaggedDot) -> None:
        super().__init__(blocking)
        self.dot = dot

    def emit_ragged_rows(self, frame: Frame) -> None:
        """A group is cut into blocks from its own first row, and a unit does those that start among its MC rows."""
        k, b, dot = frame.k, self.blocking, self.dot
        run_rows = dot.length * dot.inner
        for outer, across, down in units(frame, dot.outer_batches, b.column_blocks, b.row_blocks):
            own, columns = self.rows.block(down, b.mc), self.columns.block(across, b.nc)
            top, bottom = value_of(k, own.start), value_of(k, own.start + own.size)
            first_run = own.start // run_rows
            with each(k, (own.start + own.size - 1) // run_rows - first_run + 1) as later:
                run = (first_run + later).clamp(0, dot.runs - 1)
                origin = value_of(k, run * run_rows)
                reached = k.variable(origin)
                with each(k, dot.group_count) as group:
                    begin = reached.get()
                    end = k.min(begin + self._size(frame, outer, run, group), origin + run_rows)
                    reached.set(end)
                    start = begin + (k.max(top - begin, 0) + (b.mc - 1)) // b.mc * b.mc
                    with k.when(start < k.min(end, bottom)):
                        rows = _span(start, k.min(end, start + b.mc), dot.rows, b.mc)
                        self.emit_block(frame, group * dot.outer_batches + outer, ZERO, rows, columns)
                start, end = k.max(reached.get(), top), k.min(origin + run_rows, bottom)
                with k.when(start < end):
                    self._store_zeros(frame, outer, _span(start, end, dot.rows, b.mc), columns)

    def emit_ragged_depth(self, frame: Frame) -> None:
        k, b, dot = frame.k, self.blocking, self.dot
        for group, outer, across, down in units(frame, dot.group_count, dot.outer_batches, *self.grid[2:]):
            rows, columns = self.rows.block(down, b.mc), self.columns.block(across, b.nc)
            batch = group * dot.outer_batches + outer
            with self._steps_of(frame, outer, group) as steps:
                self.emit_block(frame, batch, ZERO, rows, columns, steps)
            with k.otherwise():
                self._store_zeros(frame, batch, rows, columns)

    @contextmanager
    def _steps_of(self, frame: Frame, outer: Index, group: Index) -> Iterator[IndexSpan]:
        """A branch that is taken if the group has any steps of K."""
        k, depth = frame.k, self.dot.depth
        begin, end = (k.variable(k.constant(0, S64)) for _ in range(2))
        with each(k, group + 1) as earlier:
            begin.set(end.get())
            end.set(k.min(end.get() + self._size(frame, outer, ZERO, earlier), depth))
        with k.when(begin.get() < end.get()):
            yield _span(begin.get(), end.get(), depth, depth)

    def _size(self, frame: Frame, outer: Index, run: Index, group: Index) -> Value:
        """In rows or in steps of K. Whatever the sizes say, nothing outside the arrays is touched."""
        k, dot = frame.k, self.dot
        leading = dot.sizes.dims[:-1]
        at = delinearize(outer * dot.runs + run, leading) if leading else ()
        size = convert(frame.element(dot.sizes, (*at, group)), S64)
        return k.min(k.max(size, 0), dot.length) * dot.inner

    def _store_zeros(self, frame: Frame, batch: Index, rows: IndexSpan, columns: IndexSpan) -> None:
        k, dot = frame.k, self.dot
        with each(k, rows.size) as i:
            for _, index, lanes in vectors(k, columns, self.blocking.lanes, dot.columns):
                store_sums(frame, dot.node, dot.result(batch, rows.start + i, index), k.constant(0, self.dtype, lanes))


def _span(start: Value, end: Value, total: int, most: int) -> IndexSpan:
    return IndexSpan(as_index(start, 0, total - 1), as_index(end - start, 1, min(total, most)))
