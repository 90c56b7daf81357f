"""Dots and convolutions, as batches of matrix products on tiles in shared memory.

A block makes one tile of the result, each thread a small square of it in registers. A convolution's patches are read
through the index algebra, and never stored. Too few tiles to fill the device split the sum among blocks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from hlow.codegen.buffers import Buffer
from hlow.codegen.convert import convert
from hlow.codegen.indices import counting, holds, lane_indices
from hlow.codegen.values import Value
from hlow.gpu.kernels import direct_convolution
from hlow.gpu.reads import bytes_along, is_contiguous
from hlow.gpu.strategy import Frame, Job, Phase, Strategy, below, spread, striding
from hlow.index import Index, delinearize, linearize, maps
from hlow.index.accesses import fresh_position, trace
from hlow.index.rounding import ceil_div, power_above
from hlow.ir import Node, Shape
from hlow.passes.dots.products import Convolution, Product

_THREADS_ACROSS = 16
_STEP_BYTES = 64  # of each operand's row that a block holds at a time
_LEAST_SPLIT = 256  # steps
_MOST_SPLITS = 64


def strategy(job: Job, hero: Node) -> Strategy:
    product = Product.of(hero)
    if isinstance(product, Convolution) and product.is_thin:
        return direct_convolution.strategy(job, product)
    gemm = _Gemm(job, product)
    phase = Phase(gemm.emit, gemm.threads, job.blocks_for(math.prod(gemm.grid), gemm.threads))
    if gemm.splits == 1:
        return Strategy("tiled product", [phase])
    partials = Shape(gemm.dtype, (gemm.splits, hero.shape.size))
    return Strategy("tiled product, split", [phase, spread(job, hero.shape.size, gemm.add_splits)], [partials])


class _Gemm:
    def __init__(self, job: Job, product: Product) -> None:
        self.job, self.product, self.dtype = job, product, product.accumulator
        self.sizes = product.rows, product.columns
        widest = job.tuning.product_side
        if product.batches * math.prod(ceil_div(n, widest) for n in self.sizes) < job.target.multiprocessors:
            widest //= 2
        self.tile = [min(widest, power_above(n)) for n in self.sizes]
        self.square = [max(1, n // _THREADS_ACROSS) for n in self.tile]  # a thread's part
        self.threads = math.prod(self.tile) // math.prod(self.square)
        self.steps = min(_STEP_BYTES // self.dtype.itemsize, power_above(product.depth))
        tiles = (product.batches, *(ceil_div(n, side) for n, side in zip(self.sizes, self.tile)))
        idle = 2 * job.target.multiprocessors // math.prod(tiles)
        rounds = ceil_div(product.depth, self.steps)
        self.rounds = ceil_div(rounds, max(1, min(idle, product.depth // _LEAST_SPLIT, _MOST_SPLITS)))
        self.splits = ceil_div(rounds, self.rounds)
        self.grid = (self.splits, *tiles)

    def emit(self, frame: Frame) -> None:
        k, thread = frame.k, frame.thread
        # A little padding spreads a panel's rows over the banks, and keeps a thread's part of one aligned.
        panels = [thread.shared(Shape(self.dtype, (self.steps, n + m))) for n, m in zip(self.tile, self.square)]
        place = delinearize(thread.id, [n // m for n, m in zip(self.tile, self.square)])
        own = [i * m + lane for i, m, lane in zip(place, self.square, lane_indices(*self.square))]
        zero = k.constant(0, self.dtype, math.prod(self.square))
        with frame.tiles(math.prod(self.grid)) as tile:
            split, batch, *corner = delinearize(tile, self.grid)
            corner, total = [i * n for i, n in zip(corner, self.tile)], k.variable(zero)
            with counting(k, 0, self.rounds) as i:
                for side, panel in enumerate(panels):
                    self._fill(frame, panel, side, batch, corner[side], (split * self.rounds + i) * self.steps)
                thread.barrier()
                part = zero  # summed apart from the total, so that a long sum goes in blocks
                for step in range(self.steps):
                    part = k.multiply_add(panels[0][step, own[0]], panels[1][step, own[1]], part)
                total.set(total.get() + part)
                thread.barrier()
            # Through shared memory, so that the stores run along the result and the epilogue is written once.
            sums = thread.shared(Shape(self.dtype, (self.tile[0], self.tile[1] + 1)))
            sums[own] = total.get()
            thread.barrier()
            self._store(frame, sums, split, batch, corner)

    def _factor(self, side: int, batch: Index, line: Index, step: Index) -> maps.Choice | None:
        """An element of the left (0) or the right (1) operand; it counts as zero unless its bounds hold."""
        product, operand = self.product, self.product.node.operands[side]
        at = (product.right if side else product.left)(batch, line, step)
        if side or not isinstance(product, Convolution):
            return maps.Choice(operand, at)
        return product.input_element(at)

    def _fill(self, frame: Frame, panel: Buffer, side: int, batch: Index, first_line: Index, first_step: Index) -> None:
        k, lines, depth = frame.k, self.sizes[side], self.product.depth
        probe = fresh_position((self.product.batches, lines, depth))
        loads = trace(frame.fusion, filter(None, [self._factor(side, *probe)])).loads
        steps_last = bytes_along(loads, probe[2]) > bytes_along(loads, probe[1])
        with self._cells(frame, self.tile[side], self.steps, is_row_major=steps_last) as (i, j):
            line, step, value = (first_line + i).clamp(0, lines - 1), first_step + j, k.constant(0, self.dtype)
            if choice := self._factor(side, batch, line, step.clamp(0, depth - 1)):
                counts = holds(k, [*choice.bounds, maps.Bound(step, 0, depth - 1)])
                value = k.select(counts, convert(frame.element(choice.operand, choice.position), self.dtype), value)
            panel[j, i] = value

    def _store(self, frame: Frame, sums: Buffer, split: Index, batch: Index, corner: list[Index]) -> None:
        k, product = frame.k, self.product
        probe = fresh_position((product.batches, *self.sizes))
        rows_last = is_contiguous(linearize(product.result(*probe), product.node.dims), probe[1])
        with (
            self._cells(frame, *self.tile, is_row_major=not rows_last) as (i, j),
            below(k, corner[0] + i, product.rows) as row,
            below(k, corner[1] + j, product.columns) as column,
        ):
            offset = linearize(product.result(batch, row, column), product.node.dims)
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
        hero = self.product.node
        frame.assume(hero, convert(total, hero.dtype))
        frame.store_results(offset, hero.shape.size)
