"""The outer loops of a matrix product: over units of work, blocks of steps and groups of rows."""

from __future__ import annotations

import math
from functools import partial

from hlow.analysis.matmuls import MatMul
from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.gemm import microkernel
from hlow.backends.cpu.emitters.gemm.blocking import Blocking
from hlow.backends.cpu.emitters.gemm.epilogue import store_line, store_sums
from hlow.backends.cpu.emitters.gemm.packing import Packer, Workspace
from hlow.backends.cpu.emitters.gemm.spans import Span, blocks, each, is_positive, shifted, vectors
from hlow.backends.cpu.emitters.gemm.tiles import Tile
from hlow.backends.cpu.emitters.strategy import Frame, Job, Phase, Strategy
from hlow.codegen.arrays import Buffer
from hlow.codegen.indices import as_index
from hlow.indexing import ZERO, Index, delinearize, linearize
from hlow.indexing.rounding import round_up
from hlow.ir import Shape
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer


def strategy(job: Job, product: MatMul) -> Strategy:
    b = Blocking(job, product)
    gemm = _Gemm(b)
    name, own_share = f"{'small' if b.panel_strides else 'packed'} gemm", b.own_share(b.rows, b.columns)
    if job.rows:
        cost = b.cost(product.rows, product.columns) * product.batches / job.rows
        return Strategy(name, [Phase(gemm.emit_rows, job.rows, cost, own_share=own_share)], 0, gemm.space.nbytes)
    phases = [Phase(gemm.emit_units, math.prod(gemm.grid), b.cost(b.rows, b.columns), own_share=own_share)]
    if b.parts > 1:
        phases.append(Phase(gemm.emit_join, product.batches * product.rows, b.parts * product.columns / b.lanes))
    return Strategy(name, phases, gemm.partial_sums.nbytes if b.parts > 1 else 0, gemm.space.nbytes)


class _Gemm:
    def __init__(self, blocking: Blocking) -> None:
        self.blocking, self.product, self.dtype = blocking, blocking.product, blocking.word.dtype
        self.space = Workspace(blocking)
        product = self.product
        self.rows, self.columns, self.depth = map(Span.whole, (product.rows, product.columns, product.depth))
        self.grid = product.batches, blocking.parts, blocking.column_blocks, blocking.row_blocks
        self.partial_sums = Shape(self.dtype, (blocking.parts, product.batches, product.rows, product.columns))

    def emit_units(self, frame: Frame) -> None:
        b = self.blocking
        with frame.k.loop(frame.begin, frame.end) as unit:
            batch, part, across, down = delinearize(as_index(unit, 0, math.prod(self.grid) - 1), self.grid)
            self._unit(frame, batch, part, self.rows.block(down, b.rows), self.columns.block(across, b.columns))

    def emit_rows(self, frame: Frame) -> None:
        """As a stage of a pipeline, whose rows may come from several batches."""
        k, b, height, batches = frame.k, self.blocking, self.product.rows, self.product.batches
        begin, end = (unit * (batches * height // b.job.rows) for unit in (frame.begin, frame.end))
        row = k.variable(begin)
        with k.repeat() as leave_if:
            top = row.get()
            leave_if(top >= end)
            batch, first = delinearize(as_index(top, 0, batches * height - 1), (batches, height))
            size = k.min(k.min(end - top, height - top % height), b.rows)
            with blocks(k, self.columns, b.columns) as columns:
                self._unit(frame, batch, ZERO, Span(first, as_index(size, 1, b.rows)), columns)
            row.set(top + size)

    def emit_join(self, frame: Frame) -> None:
        """Add up the parts of split sums, in order."""
        k, product, partial_sums = frame.k, self.product, Buffer(frame.shared, self.partial_sums)
        lines = product.batches, product.rows
        with k.loop(frame.begin, frame.end) as unit:
            batch, row = delinearize(as_index(unit, 0, math.prod(lines) - 1), lines)
            for _, columns, lanes in vectors(k, self.columns, self.blocking.lanes, product.columns):
                total = k.variable(k.constant(0, self.dtype, lanes))
                with each(k, self.blocking.parts) as part:
                    total.set(total.get() + partial_sums[part, batch, row, columns])
                store_sums(frame, product.node, product.result(batch, row, columns), total.get())

    def _unit(self, frame: Frame, batch: Index, part: Index, rows: Span, columns: Span) -> None:
        k, b = frame.k, self.blocking
        whole = self.depth.block(part, b.part_depth)
        with blocks(k, whole, b.depth) as depth:
            packer, done = Packer(frame, b, self.space, batch, depth), depth.start - whole.start
            panels = packer.panels(columns)
            with blocks(k, rows, b.group) as group:
                if b.sums_in_place:
                    corner = linearize(self.product.result(batch, group.start, columns.start), self.product.node.dims)
                    start, stride = frame.outputs[0].address(corner), self.product.row_stride
                else:
                    stride, row = self.space.sum_stride, group.start - rows.start if b.revisits else ZERO
                    start = shifted(frame.local.at(self.space.sums), row * stride, self.dtype)
                self._multiply(k, packer.rows(group), panels, microkernel.Sums(start, stride, done), columns)
                if not b.sums_in_place:
                    is_last_block = is_positive(k, done + b.depth + 1 - whole.size)
                    with k.when(is_last_block), each(k, group.size) as i:
                        line = shifted(start, i * stride, self.dtype)
                        self._finish(frame, line, part, batch, group.start + i, columns)

    def _multiply(
        self, k: Kernel, rows: microkernel.Rows, panels: microkernel.Panels, sums: microkernel.Sums, columns: Span
    ) -> None:
        b, tile, whole = self.blocking, self.blocking.tile, panels.number
        if b.is_narrow:
            microkernel.multiply_narrow(k, self.dtype, tile, rows, panels, sums)
            return
        many, tail = divmod(self.product.columns, tile.columns)
        if tail and not b.panel_strides and not b.sums_in_place:  # a packed panel is padded
            tail = tile.columns if many >= tuning.GEMM_MANY_PANELS else round_up(tail, b.lanes)
        every = (columns.size + tile.columns - 1) // tile.columns
        if tail == tile.columns:
            microkernel.multiply(k, b.word, tile, rows, panels._replace(number=every), sums)
            return
        if many:
            microkernel.multiply(k, b.word, tile, rows, panels, sums)
        if tail:
            start = shifted(panels.start, whole * panels.panel_stride, self.dtype)
            panels = panels._replace(start=start, number=every - whole)
            sums = sums._replace(start=shifted(sums.start, whole * tile.columns, self.dtype))
            microkernel.multiply(k, b.word, Tile(tile.rows, tail), rows, panels, sums)

    def _finish(self, frame: Frame, sums: Pointer, part: Index, batch: Index, row: Index, columns: Span) -> None:
        product, partial_sums = self.product, Buffer(frame.shared, self.partial_sums)
        if self.blocking.parts == 1:
            store_line(frame, product.node, sums, columns, product.columns, partial(product.result, batch, row))
            return
        for along, index, lanes in vectors(frame.k, columns, self.blocking.lanes, product.columns):
            partial_sums[part, batch, row, index] = shifted(sums, along, self.dtype).load(self.dtype, lanes)
