"""Batched Cholesky, LU with partial pivoting and triangular solve of small real or complex matrices, one in each lane.

The tiniest, when alone, are unrolled, and so live in registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.library_calls import lanes
from hlow.backends.cpu.emitters.library_calls.lanes import Int
from hlow.backends.cpu.emitters.library_calls.matrices import Matrix, Number, vectors_of
from hlow.backends.cpu.emitters.strategy import Frame, Phase, Strategy
from hlow.buffers.alignment import aligned
from hlow.indexing.rounding import ceil_div
from hlow.ir import Node, Shape
from hlow.ir.dtypes import S32, S64
from hlow.ir.library_calls import LibraryCall
from hlow.ir.records import dataclass
from hlow.llvm.builder import Kernel, Variable
from hlow.llvm.pointers import Pointer
from hlow.llvm.target import Target
from hlow.llvm.values import Value


def strategy(hero: Node, call: LibraryCall, target: Target) -> Strategy | None:
    if call.name not in tuning.SOLVER_LARGEST_SCALAR:
        return None
    width = lanes.lanes_for(call.batch, call.dtype.real, target)
    m, n = call.sizes["m"], call.sizes["n"]
    largest = tuning.SOLVER_LARGEST_BATCHED if width > 2 else tuning.SOLVER_LARGEST_SCALAR[call.name]
    if call.dtype.is_complex and width <= 2:
        largest = tuning.SOLVER_LARGEST_COMPLEX if call.batch > 1 else 0
    if max(m, n) > largest:
        return None
    if call.name == "triangular_solve" and m >= width and not call.dtype.is_complex:
        return None  # the right-hand sides fill the lanes themselves
    groups = ceil_div(call.batch, width)
    phase = Phase(
        partial(_emit, hero, call, width), groups, m * n * (min(m, n) + 8) * (3 if call.dtype.is_complex else 1)
    )
    local_bytes = sum(_nbytes(item, width) for item in (call.operands | call.results).values())
    return Strategy(f"small {call.name}", [phase], local_bytes=0 if _is_unrolled(call) else local_bytes)


def _is_unrolled(call: LibraryCall) -> bool:
    return call.batch == 1 and max(call.sizes.values()) <= tuning.SOLVER_LARGEST_UNROLLED


def _nbytes(item: Shape, width: int) -> int:
    return aligned(item.nbytes * width)


def _emit(hero: Node, call: LibraryCall, width: int, frame: Frame) -> None:
    k, unrolled = frame.k, _is_unrolled(call)
    arrays, free = {}, frame.local
    for name, item in (call.operands | call.results).items():
        memory = Pointer.stack(k, item.nbytes, item.dtype.real.itemsize) if unrolled else free
        arrays[name] = Matrix.packed(memory, item.dtype, width, item.dims[0] if item.dims else 1)
        free = free.at(_nbytes(item, width))
    for group in lanes.units(frame, ceil_div(call.batch, width)):
        for name, array in zip(call.operands, lanes.operand_buffers(frame, hero)):
            rows, length = lanes.rows_of(array, group, width), array.shape.size // call.batch
            lanes.rows_to_lanes(rows, length, vectors_of(arrays[name]), unrolled=unrolled)
        getattr(_Solvers(k, call, width, unrolled), call.name)(**arrays)
        for name, array in zip(call.results, frame.outputs):
            rows, length = lanes.rows_of(array, group, width), array.shape.size // call.batch
            lanes.lanes_to_rows(vectors_of(arrays[name]), length, rows, unrolled=unrolled)


@dataclass(frozen=True)
class _Solvers:
    k: Kernel
    call: LibraryCall
    width: int
    unrolled: bool

    def range(self, start: Int, stop: Int) -> Iterator[Int]:
        return lanes.loop(self.k, start, stop, unrolled=self.unrolled)

    def number(self, i: Int) -> Value:
        return self.k.as_value(i, S64).cast(S32).splat(self.width)

    def note_failure(self, first: Variable, failed: Value, column: Int) -> None:
        first.set(self.k.select(first.get().eq(0) & failed, self.number(column + 1), first.get()))

    def cholesky(self, a: Matrix, info: Matrix) -> None:
        n, failure = self.call.sizes["n"], self.k.variable(self.number(0))
        for j in self.range(0, n):
            self.note_failure(failure, ~(a[j, j].real > 0), j)
            a[j, j] = root = self.k.intrinsic("sqrt", a[j, j].real)
            for i in self.range(j + 1, n):
                a[i, j] /= Number([root])
            for column in self.range(j + 1, n):
                self.eliminate(a, column, a[column, j].conjugate(), j, column, n)
        info[0] = failure.get()

    def lu(self, a: Matrix, pivots: Matrix, info: Matrix) -> None:
        (m, n), failure = self.call.operands["a"].dims, self.k.variable(self.number(0))
        for j in self.range(0, min(m, n)):
            best = self.largest_below(a, j, m)
            pivots[j] = best + 1
            for column in self.range(0, n):
                self.swap(a.corner(0, column), j, best, m)
            size = a[j, j].magnitude()
            self.note_failure(failure, size.eq(0), j)
            pivot = a[j, j].where(size.ne(0), 1)  # all below a zero pivot is zero, and stays so
            for i in self.range(j + 1, m):
                a[i, j] /= pivot
            for column in self.range(j + 1, n):
                self.eliminate(a, column, a[j, column], j, j + 1, m)
        info[0] = failure.get()

    def triangular_solve(self, a: Matrix, b: Matrix) -> None:
        """X op(A) = B, a column at a time. From the left, it is the transposed equation."""
        has, (m, n) = self.call.options.__contains__, self.call.operands["b"].dims
        is_transposed = (has("transpose") or has("adjoint")) != has("left")
        b, m, n = (b.transposed(), n, m) if has("left") else (b, m, n)
        a, forward = a.transposed() if is_transposed else a, has("lower") == is_transposed

        def factor(row: Int, column: Int) -> Number:
            return a[row, column].conjugate() if has("adjoint") else a[row, column]

        for step in self.range(0, n):
            j = step if forward else n - 1 - step
            if not has("unit"):
                pivot = factor(j, j)
                for i in self.range(0, m):
                    b[i, j] /= pivot
            for column in self.range(j + 1, n) if forward else self.range(0, j):
                self.eliminate(b, column, factor(j, column), j, 0, m)

    def eliminate(self, a: Matrix, column: Int, factor: Number, other: Int, top: Int, bottom: int) -> None:
        """Take a multiple of another column from one, in some of the rows."""
        for i in self.range(top, bottom):
            a[i, column] = a[i, column].plus_product(-a[i, other], factor)

    def largest_below(self, a: Matrix, j: Int, rows: int) -> Value:
        k = self.k
        row, size = k.variable(self.number(j)), k.variable(a[j, j].magnitude())
        for i in self.range(j + 1, rows):
            here = a[i, j].magnitude()
            row.set(k.select(here > size.get(), self.number(i), row.get()))
            size.set(k.max(here, size.get()))
        return row.get()

    def swap(self, column: Matrix, j: Int, other: Value, rows: int) -> None:
        """Swap an element with one below it, a lane at a time. Registers cannot be indexed, so there each is tried."""
        if self.unrolled:
            for i in self.range(j + 1, rows):
                chosen = other.eq(self.number(i))
                column[j], column[i] = column[i].where(chosen, column[j]), column[j].where(chosen, column[i])
            return
        for lane in range(self.width):
            for part in column.parts():
                own = replace(part, pointer=part.pointer.at(lane, part.dtype), lanes=1)
                i = other.lane(lane).cast(S64)
                own[j], own[i] = own[i], own[j]
