"""The GEMM emitter: dots and convolutions as batched matmuls, tiled in shared memory and in registers.

A block makes one tile of the result, each thread a small square of it. A convolution is an implicit GEMM: its im2col
matrix is read through indexing maps, and never stored. Too few tiles to fill the device use split-K: blocks share the
K axis, and a second kernel adds their partial sums.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from hlow.analysis.accesses import fresh_index, trace
from hlow.analysis.matmuls import Convolution, MatMul
from hlow.backends.gpu.emitters import direct_convolution
from hlow.backends.gpu.emitters.coalescing import bytes_along, is_contiguous
from hlow.backends.gpu.emitters.strategy import Frame, Job, Phase, Strategy, below, grid_stride, striding
from hlow.backends.gpu.tuning import GEMM_K_TILE_BYTES, GEMM_THREADS_ACROSS, SPLIT_K_MAX_SPLITS, SPLIT_K_MIN_DEPTH
from hlow.codegen.arrays import Buffer
from hlow.codegen.convert import convert
from hlow.codegen.indices import counting, holds, lane_indices
from hlow.indexing import Index, delinearize, linearize, maps
from hlow.indexing.rounding import ceil_div, power_above
from hlow.ir import Node, Shape
from hlow.llvm.values import Value


def strategy(job: Job, hero: Node) -> Strategy:
    matmul = MatMul.of(hero)
    if isinstance(matmul, Convolution) and matmul.is_thin:
        return direct_convolution.strategy(job, matmul)
    gemm = _Gemm(job, matmul)
    phase = Phase(gemm.emit, gemm.threads, job.blocks_for(math.prod(gemm.grid), gemm.threads))
    if gemm.splits == 1:
        return Strategy("tiled gemm", [phase])
    partials = Shape(gemm.dtype, (gemm.splits, hero.shape.size))
    return Strategy("split-k gemm", [phase, grid_stride(job, hero.shape.size, gemm.add_splits)], [partials])


class _Gemm:
    def __init__(self, job: Job, matmul: MatMul) -> None:
        self.job, self.matmul, self.dtype = job, matmul, matmul.accumulator
        self.sizes = matmul.rows, matmul.columns
        widest = job.tuning.gemm_tile
        if matmul.batches * math.prod(ceil_div(n, widest) for n in self.sizes) < job.target.multiprocessors:
            widest //= 2
        self.tile = [min(widest, power_above(n)) for n in self.sizes]
        self.square = [max(1, n // GEMM_THREADS_ACROSS) for n in self.tile]  # a thread's part
        self.threads = math.prod(self.tile) // math.prod(self.square)
        self.k_tile = min(GEMM_K_TILE_BYTES // self.dtype.itemsize, power_above(matmul.depth))
        tiles = (matmul.batches, *(ceil_div(n, side) for n, side in zip(self.sizes, self.tile)))
        idle = 2 * job.target.multiprocessors // math.prod(tiles)
        rounds = ceil_div(matmul.depth, self.k_tile)
        self.rounds = ceil_div(rounds, max(1, min(idle, matmul.depth // SPLIT_K_MIN_DEPTH, SPLIT_K_MAX_SPLITS)))
        self.splits = ceil_div(rounds, self.rounds)
        self.grid = (self.splits, *tiles)

    def emit(self, frame: Frame) -> None:
        k, thread = frame.k, frame.thread
        # A little padding avoids bank conflicts between a panel's rows, and keeps a thread's part aligned.
        panels = [thread.shared(Shape(self.dtype, (self.k_tile, n + m))) for n, m in zip(self.tile, self.square)]
        thread_index = delinearize(thread.id, [n // m for n, m in zip(self.tile, self.square)])
        own = [i * m + lane for i, m, lane in zip(thread_index, self.square, lane_indices(*self.square))]
        zero = k.constant(0, self.dtype, math.prod(self.square))
        with frame.tiles(math.prod(self.grid)) as tile:
            split, batch, *corner = delinearize(tile, self.grid)
            corner = [i * n for i, n in zip(corner, self.tile)]
            total = k.variable(zero)
            with counting(k, 0, self.rounds) as i:
                for side, panel in enumerate(panels):
                    self._fill_panel(frame, panel, side, batch, corner[side], (split * self.rounds + i) * self.k_tile)
                thread.barrier()
                part = zero  # summed apart from the total, so that a long sum goes in blocks
                for k_index in range(self.k_tile):
                    part = k.multiply_add(panels[0][k_index, own[0]], panels[1][k_index, own[1]], part)
                total.set(total.get() + part)
                thread.barrier()
            # Through shared memory, so that the stores coalesce and the epilogue is written once.
            sums = thread.shared(Shape(self.dtype, (self.tile[0], self.tile[1] + 1)))
            sums[own] = total.get()
            thread.barrier()
            self._store(frame, sums, split, batch, corner)

    def _operand_element(self, side: int, batch: Index, line: Index, k_index: Index) -> maps.Choice | None:
        """An element of the left (0) or the right (1) operand; it counts as zero unless its bounds hold."""
        matmul, operand = self.matmul, self.matmul.node.operands[side]
        at = (matmul.right if side else matmul.left)(batch, line, k_index)
        if side or not isinstance(matmul, Convolution):
            return maps.Choice(operand, at)
        return matmul.input_element(at)

    def _fill_panel(self, frame: Frame, panel: Buffer, side: int, batch: Index, top: Index, first_k: Index) -> None:
        k, lines, depth = frame.k, self.sizes[side], self.matmul.depth
        probe = fresh_index((self.matmul.batches, lines, depth))
        loads = trace(frame.fusion, filter(None, [self._operand_element(side, *probe)])).loads
        is_k_minor = bytes_along(loads, probe[2]) > bytes_along(loads, probe[1])
        with self._cells(frame, self.tile[side], self.k_tile, is_row_major=is_k_minor) as (i, j):
            line, k_index = (top + i).clamp(0, lines - 1), first_k + j
            value = k.constant(0, self.dtype)
            if choice := self._operand_element(side, batch, line, k_index.clamp(0, depth - 1)):
                is_inside = holds(k, [*choice.bounds, maps.Bound(k_index, 0, depth - 1)])
                value = k.select(is_inside, convert(frame.element(choice.operand, choice.at), self.dtype), value)
            panel[j, i] = value

    def _store(self, frame: Frame, sums: Buffer, split: Index, batch: Index, corner: list[Index]) -> None:
        k, matmul = frame.k, self.matmul
        probe = fresh_index((matmul.batches, *self.sizes))
        is_row_minor = is_contiguous(linearize(matmul.result(*probe), matmul.node.dims), probe[1])
        with (
            self._cells(frame, *self.tile, is_row_major=not is_row_minor) as (i, j),
            below(k, corner[0] + i, matmul.rows) as row,
            below(k, corner[1] + j, matmul.columns) as column,
        ):
            offset = linearize(matmul.result(batch, row, column), matmul.node.dims)
            if self.splits == 1:
                self._finish(frame, offset, sums[i, j])
            else:
                frame.scratch[0][split, offset] = sums[i, j]

    @contextmanager
    def _cells(self, frame: Frame, rows: int, columns: int, *, is_row_major: bool) -> Iterator[tuple[Index, Index]]:
        """Share a rectangle's cells among the block's threads."""
        with striding(frame.k, frame.thread.id, rows * columns, self.threads) as cell:
            yield (cell // columns, cell % columns) if is_row_major else (cell % rows, cell // rows)

    def add_splits(self, frame: Frame, offset: Index) -> None:
        total = frame.k.variable(frame.scratch[0][0, offset])
        with counting(frame.k, 1, self.splits) as split:
            total.set(total.get() + frame.scratch[0][split, offset])
        self._finish(frame, offset, total.get())

    def _finish(self, frame: Frame, offset: Index, total: Value) -> None:
        hero = self.matmul.node
        frame.element.assume(hero, convert(total, hero.dtype))
        frame.store_results(offset, hero.shape.size)
