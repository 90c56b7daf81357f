"""A GEMM's loops around the microkernel: over MC x NC blocks, blocks of K and groups of rows; and split-K's sum."""

from __future__ import annotations

import math
from functools import partial

from hlow.analysis.matmuls import MatMul
from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.gemm import microkernel
from hlow.backends.cpu.emitters.gemm.blocking import Blocking
from hlow.backends.cpu.emitters.gemm.epilogue import store_line, store_sums
from hlow.backends.cpu.emitters.gemm.lookahead import Lookahead
from hlow.backends.cpu.emitters.gemm.packing import Packer, Workspace
from hlow.backends.cpu.emitters.gemm.spans import IndexSpan, blocks, each, is_positive, shifted, vectors
from hlow.backends.cpu.emitters.gemm.tiles import Tile
from hlow.backends.cpu.emitters.lines import units
from hlow.backends.cpu.emitters.strategy import Frame, Job, Phase, Strategy
from hlow.codegen.arrays import Buffer
from hlow.codegen.indices import as_index
from hlow.indexing import ZERO, Index, delinearize, linearize
from hlow.indexing.rounding import ceil_div, round_up
from hlow.ir import Shape
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value


def gemm_strategy(job: Job, matmul: MatMul) -> Strategy:
    b = Blocking(job, matmul)
    gemm = Gemm(b)
    name = "small gemm" if b.panel_strides else "packed gemm"
    own_share = b.own_share(b.mc, b.nc)
    if job.rows:
        cost = b.cost(matmul.rows, matmul.columns) * matmul.batches / job.rows
        return Strategy(name, [Phase(gemm.emit_rows, job.rows, cost, own_share=own_share)], 0, gemm.space.nbytes)
    phases = [Phase(gemm.emit_units, math.prod(gemm.grid), b.cost(b.mc, b.nc), own_share=own_share)]
    if b.splits > 1:
        phases.append(Phase(gemm.emit_split_k_sum, matmul.batches * matmul.rows, b.splits * matmul.columns / b.lanes))
    return Strategy(name, phases, gemm.partial_sums.nbytes if b.splits > 1 else 0, gemm.space.nbytes)


class Gemm:
    def __init__(self, blocking: Blocking) -> None:
        self.blocking, self.matmul, self.dtype = blocking, blocking.matmul, blocking.word.dtype
        self.space = Workspace(blocking)
        matmul = self.matmul
        self.rows, self.columns, self.depth = map(IndexSpan.whole, (matmul.rows, matmul.columns, matmul.depth))
        self.grid = matmul.batches, blocking.splits, blocking.column_blocks, blocking.row_blocks
        self.partial_sums = Shape(self.dtype, (blocking.splits, matmul.batches, matmul.rows, matmul.columns))

    def emit_units(self, frame: Frame) -> None:
        b, count = self.blocking, math.prod(self.grid)
        for (unit,) in units(frame, count):
            batch, split, across, down = delinearize(unit, self.grid)
            rows, columns = self.rows.block(down, b.mc), self.columns.block(across, b.nc)
            self.emit_block(frame, batch, split, rows, columns, following=unit + 1 if b.looks_ahead else None)

    def emit_rows(self, frame: Frame) -> None:
        """As a stage of a pipeline, whose rows may come from several batches."""
        k, b, height, batches = frame.k, self.blocking, self.matmul.rows, self.matmul.batches
        begin, end = (unit * (batches * height // b.job.rows) for unit in (frame.begin, frame.end))
        row = k.variable(begin)
        with k.repeat() as leave_if:
            top = row.get()
            leave_if(top >= end)
            batch, first = delinearize(as_index(top, 0, batches * height - 1), (batches, height))
            size = k.min(k.min(end - top, height - top % height), b.mc)
            with blocks(k, self.columns, b.nc) as columns:
                self.emit_block(frame, batch, ZERO, IndexSpan(first, as_index(size, 1, b.mc)), columns)
            row.set(top + size)

    def emit_split_k_sum(self, frame: Frame) -> None:
        """Add up the splits' partial sums, in order."""
        k, matmul, partial_sums = frame.k, self.matmul, Buffer(frame.shared, self.partial_sums)
        for batch, row in units(frame, matmul.batches, matmul.rows):
            for _, columns, lanes in vectors(k, self.columns, self.blocking.lanes, matmul.columns):
                total = k.variable(k.constant(0, self.dtype, lanes))
                with each(k, self.blocking.splits) as split:
                    total.set(total.get() + partial_sums[split, batch, row, columns])
                store_sums(frame, matmul.node, matmul.result(batch, row, columns), total.get())

    def emit_block(
        self,
        frame: Frame,
        batch: Index,
        split: Index,
        rows: IndexSpan,
        columns: IndexSpan,
        steps: IndexSpan | None = None,
        following: Index | None = None,
    ) -> None:
        """At most MC x NC of the result, summed over one split of K, or else over `steps`.

        Given the number of the `following` unit, it prefetches each next block of the right operand.
        """
        k, b = frame.k, self.blocking
        whole = steps or self.depth.block(split, b.split_depth)
        with blocks(k, whole, b.kc) as depth:
            packer = Packer(frame, b, self.space, batch, depth)
            done = depth.start - whole.start
            panels = packer.panels(columns)
            is_last_block = is_positive(k, done + b.kc + 1 - whole.size)
            lookahead = None
            if following is not None:
                own = b.right.address(frame, batch, columns.start, depth.start + b.kc) if b.revisits else None
                lookahead = self._aimed(frame, own, is_last_block, following)
            with blocks(k, rows, b.group) as group:
                if b.sums_in_place:
                    corner = linearize(self.matmul.result(batch, group.start, columns.start), self.matmul.node.dims)
                    start, stride = frame.outputs[0].address(corner), self.matmul.row_stride
                else:
                    stride = self.space.sum_stride
                    row = group.start - rows.start if b.revisits else ZERO
                    start = shifted(frame.local.at(self.space.sums), row * stride, self.dtype)
                self._multiply(k, packer.rows(group), panels, microkernel.Sums(start, stride, done), columns, lookahead)
                if not b.sums_in_place:
                    with k.when(is_last_block), each(k, group.size) as i:
                        line = shifted(start, i * stride, self.dtype)
                        self._finish(frame, line, split, batch, group.start + i, columns)

    def _aimed(self, frame: Frame, own: Pointer | None, is_last_block: Value, following: Index) -> Lookahead:
        """At the unit's `own` next block; or after its last, at the first of the following unit."""
        k, b, count = frame.k, self.blocking, math.prod(self.grid)
        batch, split, across, _ = delinearize(following.clamp(0, count - 1), self.grid)
        start = b.right.address(frame, batch, across * b.nc, split * b.split_depth)
        is_wanted = is_positive(k, count - following)
        if own is not None:
            start, is_wanted = Pointer.select(is_last_block, start, own), is_wanted | ~is_last_block
        runs, tiles = b.right.runs(b.nc, b.kc, b.tile.columns), ceil_div(b.mc, b.tile.rows) * (b.nc // b.tile.columns)
        assert runs
        lookahead = Lookahead(frame.local.at(self.space.lookahead))
        lookahead.aim(start, runs, is_wanted, tiles * b.kc_words)
        return lookahead

    def _multiply(
        self,
        k: Kernel,
        rows: microkernel.Rows,
        panels: microkernel.MicroPanels,
        sums: microkernel.Sums,
        columns: IndexSpan,
        lookahead: Lookahead | None,
    ) -> None:
        b, tile, whole = self.blocking, self.blocking.tile, panels.number
        if b.is_narrow:
            microkernel.multiply_narrow(k, self.dtype, tile, rows, panels, sums)
            return
        many, tail = divmod(self.matmul.columns, tile.columns)
        if tail and not b.panel_strides and not b.sums_in_place:  # a packed micro-panel is padded
            tail = tile.columns if many >= tuning.GEMM_MANY_PANELS else round_up(tail, b.lanes)
        every = (columns.size + tile.columns - 1) // tile.columns
        if tail == tile.columns:
            microkernel.multiply(k, b.word, tile, rows, panels._replace(number=every), sums, lookahead)
            return
        if many:
            microkernel.multiply(k, b.word, tile, rows, panels, sums, lookahead)
        if tail:
            start = shifted(panels.start, whole * panels.panel_stride, self.dtype)
            panels = panels._replace(start=start, number=every - whole)
            sums = sums._replace(start=shifted(sums.start, whole * tile.columns, self.dtype))
            microkernel.multiply(k, b.word, Tile(tile.rows, tail), rows, panels, sums)

    def _finish(self, frame: Frame, sums: Pointer, split: Index, batch: Index, row: Index, columns: IndexSpan) -> None:
        matmul, partial_sums = self.matmul, Buffer(frame.shared, self.partial_sums)
        if self.blocking.splits == 1:
            store_line(
                frame,
                matmul.node,
                sums,
                columns,
                matmul.columns,
                partial(matmul.result, batch, row),
                self.blocking.epilogue_lanes,
            )
            return
        for along, index, lanes in vectors(frame.k, columns, self.blocking.lanes, matmul.columns):
            partial_sums[split, batch, row, index] = shifted(sums, along, self.dtype).load(self.dtype, lanes)
