"""The outlined kernels of a blocked LU: factoring a panel a *strip* of columns at a time, and updating others by it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.gemm import microkernel
from hlow.backends.cpu.emitters.gemm.tiles import Tile
from hlow.backends.cpu.emitters.library_calls.lanes import Int, Vectors, multiply_subtract
from hlow.buffers.alignment import ALIGNMENT
from hlow.codegen.indices import as_index
from hlow.indexing import Index
from hlow.ir import DType
from hlow.ir.dtypes import S32, S64
from hlow.llvm import shuffles
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.target import Target
from hlow.llvm.values import Value

_MOST_COLUMNS = 8 * tuning.GEMM_USUAL_MR  # that are updated together


def strip_width(dtype: DType, target: Target) -> int:
    """Also the height of a *block* of rows, which is the width of the microkernel's tile."""
    return 2 * target.lanes(dtype)


def panel_stride(dtype: DType, target: Target) -> int:
    """Elements from one block of a packed panel to the next."""
    return tuning.LU_WIDEST_PANEL * strip_width(dtype, target) + ALIGNMENT // dtype.itemsize


class Factors:
    """An n x n matrix by columns, `stride` apart, with zeros that make up its last block of rows.

    A panel's L is also kept negated and `packed`, as the microkernel's right operand. So a column of L in the matrix
    is not read once its strip is done, and gets the later swaps of rows only at the end.
    """

    def __init__(self, dtype: DType, a: Pointer, n: Value, stride: Value, packed: Pointer, pivots: Pointer) -> None:
        self.dtype, self.a, self.n, self.stride, self.packed, self.pivots = dtype, a, n, stride, packed, pivots
        self.k, self.strip = a.k, strip_width(dtype, a.k.target)

    def __str__(self) -> str:
        return f"{self.a}, {self.n}, {self.stride}, {self.packed}, {self.pivots}"

    def as_parameter_of(self, k: Kernel) -> Factors:
        a, n, stride = Pointer.parameter(k), k.parameter(S64), k.parameter(S64)
        return Factors(self.dtype, a, n, stride, Pointer.parameter(k), Pointer.parameter(k))

    def call(self, method: Callable[..., None], *arguments: Pointer | Int) -> None:
        """One of the next three."""
        passed = [self.k.constant(x, S64) if isinstance(x, int) else x for x in arguments]
        self.k.call_outlined(f"lu.{method.__name__}.{self.dtype}", lambda _, *given: method(*given), self, *passed)

    def factor_panel(self, first: Value, width: Value, info: Pointer) -> None:
        k, dtype = self.k, self.dtype
        with k.when(first.eq(0)):
            info.store(k.constant(0, S32))
        with k.loop(first, k.min(first + width, self.n), self.strip) as begin:
            end = k.min(begin + self.strip, self.n)
            with k.when(begin > first):
                self.call(Factors.update, first, begin - first, begin, end)
            with k.loop(begin, end) as j:
                best = self.largest_below(begin, j)
                self.pivots.at(j, S32).store((best + 1).cast(S32))
                with k.loop(begin, end) as column:
                    self.swap(self.at(j, column), self.at(best, column))
                with k.loop(0, j - first) as column:
                    self.swap(*[self.packed_rows(row - first).after(column).pointer for row in (j, best)])
                pivot, failure = self.at(j, j).load(dtype), info.load(S32)
                info.store(k.select(failure.eq(0) & pivot.eq(0), (j + 1).cast(S32), failure))
                divisor = k.select(pivot.eq(0), 1, pivot)  # all below a zero pivot is zero, and stays so
                self.eliminate(first, j, begin, end, divisor, is_diagonal=True)
                with k.loop(begin + self.strip, self.n, self.strip) as top:
                    self.eliminate(first, j, top, end, divisor, is_diagonal=False)

    def update(self, first: Value, width: Value, begin: Value, end: Value) -> None:
        """Columns `begin` to `end`, by a panel's first `width`: swap rows, solve for U's part, and update the rest."""
        k, strip = self.k, self.strip
        offsets = Pointer.stack(k, S64.itemsize * _MOST_COLUMNS)
        with k.loop(0, k.min(end - begin, _MOST_COLUMNS)) as j:
            offsets.at(j, S64).store(j * self.stride)
        with k.loop(begin, end, _MOST_COLUMNS) as left:
            right = k.min(left + _MOST_COLUMNS, end)

            def subtract(steps: Value, top: Value, blocks: Value) -> None:
                """From so many blocks of rows, the product of L's first columns and U's first rows."""
                in_order = Pointer.table(k, np.arange(tuning.LU_WIDEST_PANEL, dtype=np.int64).tobytes())
                u = microkernel.Rows(self.at(first, left), offsets, _size(right - left), in_order, _size(steps))
                apart = panel_stride(self.dtype, k.target)
                lower = microkernel.MicroPanels(self.packed_rows(top).pointer, strip, apart, _size(blocks))
                sums = microkernel.Sums(self.at(first + top, left), _size(self.stride), Index.of(1))
                microkernel.multiply(k, microkernel.Word(self.dtype), Tile(tuning.GEMM_USUAL_MR, strip), u, lower, sums)

            with k.loop(left, right) as j:
                self.swap_rows(j, first, first + width)
            with k.loop(0, width, strip) as top:
                with k.when(top > 0):
                    subtract(top, top, k.constant(1, S64))
                with k.loop(left, right) as j:
                    self.substitute(self.blocks(first + top, j), self.packed_rows(top).after(top))
            half_cache = k.constant(k.target.l2_bytes // (2 * self.dtype.itemsize * strip), S64)
            in_cache = k.max(half_cache // width, 1) * strip
            with k.loop(width, self.n - first, in_cache) as top:
                subtract(width, top, (k.min(self.n - first - top, in_cache) + (strip - 1)) // strip)

    def swap_later_rows(self, j: Value) -> None:
        self.swap_rows(j, (j | (self.strip - 1)) + 1, self.n)

    def substitute(self, block: Vectors, triangle: Vectors) -> None:
        """Solve within one block of a column."""
        x, strip = block[0], self.strip
        for i in range(strip - 1):
            lower = self.k.multiply_add(triangle[i], x.lane(i), x)
            x = shuffles.shuffle(x, lower, [lane + strip * (lane > i) for lane in range(strip)])
        block[0] = x

    def eliminate(self, first: Value, j: Value, top: Value, end: Value, divisor: Value, *, is_diagonal: bool) -> None:
        """In one block of rows, find column j of L, pack it, and use it on the strip's later columns, up to `end`."""

        def change(column: Value, new: Value) -> None:
            block, is_below = self.blocks(top, column), self.row_numbers(top) > j.cast(self.dtype)
            block[0] = self.k.select(is_below, new, block[0]).frozen() if is_diagonal else new

        factors = self.blocks(top, j)[0] / divisor
        change(j, factors)
        self.packed_rows(top - first)[j - first] = -factors
        with self.k.loop(j + 1, end) as column:
            change(column, multiply_subtract(self.blocks(top, column)[0], factors, self.at(j, column).load(self.dtype)))

    def largest_below(self, begin: Value, j: Value) -> Value:
        """The first row from j on with the largest element of column j; or j, if there are only zeros and NaNs."""
        k, diagonal = self.k, j.cast(self.dtype).splat(self.strip)
        size, row = k.variable(k.constant(0, self.dtype, self.strip)), k.variable(diagonal)
        with k.loop(begin, self.n, self.strip) as top:
            numbers = self.row_numbers(top)
            here, before = k.select(numbers >= diagonal, abs(self.blocks(top, j)[0]), 0), size.get()
            row.set(k.select(here > before, numbers, row.get()))
            size.set(k.max(here, before))
        (largest,) = shuffles.reduce_lanes([size.get()], lambda x, y: [k.max(*x, *y)])
        rows = k.select(size.get().eq(largest), row.get(), np.inf)
        return shuffles.reduce_lanes([rows], lambda x, y: [k.min(*x, *y)])[0].cast(S64)

    def row_numbers(self, top: Value) -> Value:
        return self.k.vector(range(self.strip), self.dtype) + top.cast(self.dtype)

    def swap_rows(self, column: Value, begin: Value, end: Value) -> None:
        with self.k.loop(begin, end) as i:
            self.swap(self.at(i, column), self.at(self.pivots.at(i, S32).load(S32).cast(S64) - 1, column))

    def swap(self, x: Pointer, y: Pointer) -> None:
        old, other = x.load(self.dtype), y.load(self.dtype)
        x.store(other)
        y.store(old)

    def at(self, row: Int, column: Int) -> Pointer:
        return self.a.at(self.stride * column, self.dtype).at(row, self.dtype)

    def blocks(self, top: Int, column: Int) -> Vectors:
        return Vectors.packed(self.at(top, column), self.dtype, self.strip)

    def packed_rows(self, row: Value) -> Vectors:
        """For each of a panel's columns, its elements from this row of the panel on."""
        block, lane = row >> (self.strip.bit_length() - 1), row & (self.strip - 1)
        start = self.packed.at(block * panel_stride(self.dtype, self.k.target) + lane, self.dtype)
        return Vectors.packed(start, self.dtype, self.strip)


def _size(value: Value) -> Index:
    return as_index(value, 1, S32.max)
