"""Batched Cholesky, LU with partial pivoting and triangular solve of small real matrices, one in each lane.

The tiniest, when alone, are unrolled, and so live in registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.library_calls import lanes
from hlow.backends.cpu.emitters.library_calls.lanes import Int, Vectors, multiply_subtract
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
    if call.dtype.is_complex or call.name not in tuning.SOLVER_LARGEST_SCALAR:
        return None
    width = lanes.lanes_for(call.batch, call.dtype, target)
    m, n = call.sizes["m"], call.sizes["n"]
    largest = tuning.SOLVER_LARGEST_BATCHED if width > 2 else tuning.SOLVER_LARGEST_SCALAR[call.name]
    if max(m, n) > largest:
        return None
    if call.name == "triangular_solve" and m >= width:
        return None  # the right-hand sides fill the lanes themselves
    groups = ceil_div(call.batch, width)
    phase = Phase(partial(_emit, hero, call, width), groups, m * n * (min(m, n) + 8))
    local_bytes = sum(_nbytes(item, width) for item in (call.operands | call.results).values())
    return Strategy(f"small {call.name}", [phase], local_bytes=0 if _is_unrolled(call) else local_bytes)


def _is_unrolled(call: LibraryCall) -> bool:
    return call.batch == 1 and max(call.sizes.values()) <= tuning.SOLVER_LARGEST_UNROLLED


def _nbytes(item: Shape, width: int) -> int:
    return aligned(item.nbytes * width)


@dataclass(frozen=True)
class _LaneArray:
    """A number, a vector or a matrix held by columns, for each lane."""

    elements: Vectors
    shape: Shape

    def __getitem__(self, at: tuple[Int, Int]) -> Value:
        return self.elements.after(at[1] * self.shape.dims[0])[at[0]]

    def __setitem__(self, at: tuple[Int, Int], value: Value) -> None:
        self.elements.after(at[1] * self.shape.dims[0])[at[0]] = value


def _emit(hero: Node, call: LibraryCall, width: int, frame: Frame) -> None:
    k, unrolled = frame.k, _is_unrolled(call)
    arrays, free = {}, frame.local
    for name, item in (call.operands | call.results).items():
        memory = Pointer.stack(k, item.nbytes, item.dtype.itemsize) if unrolled else free
        arrays[name] = _LaneArray(Vectors.packed(memory, item.dtype, width), item)
        free = free.at(_nbytes(item, width))
    for group in lanes.units(frame, ceil_div(call.batch, width)):
        for (name, item), array in zip(call.operands.items(), lanes.operand_buffers(frame, hero)):
            lanes.rows_to_lanes(lanes.rows_of(array, group, width), item.size, arrays[name].elements, unrolled=unrolled)
        getattr(_Solvers(k, call, width, unrolled), call.name)(**arrays)
        for (name, item), array in zip(call.results.items(), frame.outputs):
            lanes.lanes_to_rows(arrays[name].elements, item.size, lanes.rows_of(array, group, width), unrolled=unrolled)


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

    def cholesky(self, a: _LaneArray, info: _LaneArray) -> None:
        n, failure = a.shape.dims[0], self.k.variable(self.number(0))
        for j in self.range(0, n):
            self.note_failure(failure, ~(a[j, j] > 0), j)
            a[j, j] = root = self.k.intrinsic("sqrt", a[j, j])
            for i in self.range(j + 1, n):
                a[i, j] /= root
            for column in self.range(j + 1, n):
                self.eliminate(a, column, a[column, j], j, top=column)
        info.elements[0] = failure.get()

    def lu(self, a: _LaneArray, pivots: _LaneArray, info: _LaneArray) -> None:
        (m, n), failure = a.shape.dims, self.k.variable(self.number(0))
        for j in self.range(0, min(m, n)):
            best = self.largest_below(a, j)
            pivots.elements[j] = best + 1
            for column in self.range(0, n):
                self.swap(a, column, j, best)
            self.note_failure(failure, a[j, j].eq(0), j)
            pivot = self.k.select(a[j, j].eq(0), 1, a[j, j])  # all below a zero pivot is zero, and stays so
            for i in self.range(j + 1, m):
                a[i, j] /= pivot
            for column in self.range(j + 1, n):
                self.eliminate(a, column, a[j, column], j, top=j + 1)
        info.elements[0] = failure.get()

    def triangular_solve(self, a: _LaneArray, b: _LaneArray) -> None:
        """X op(A) = B, a column at a time."""
        has, (m, n) = self.call.options.__contains__, b.shape.dims
        forward = has("lower") == has("transpose")
        for step in self.range(0, n):
            j = step if forward else n - 1 - step
            for i in self.range(0, 0 if has("unit") else m):
                b[i, j] /= a[j, j]
            for column in self.range(j + 1, n) if forward else self.range(0, j):
                self.eliminate(b, column, a[column, j] if has("transpose") else a[j, column], j, top=0)

    def eliminate(self, a: _LaneArray, column: Int, factor: Value, other: Int, *, top: Int) -> None:
        """Take a multiple of another column from one, from row `top` down."""
        for i in self.range(top, a.shape.dims[0]):
            a[i, column] = multiply_subtract(a[i, column], a[i, other], factor)

    def largest_below(self, a: _LaneArray, j: Int) -> Value:
        k = self.k
        row, size = k.variable(self.number(j)), k.variable(abs(a[j, j]))
        for i in self.range(j + 1, a.shape.dims[0]):
            here = abs(a[i, j])
            row.set(k.select(here > size.get(), self.number(i), row.get()))
            size.set(k.max(here, size.get()))
        return row.get()

    def swap(self, a: _LaneArray, column: Int, j: Int, other: Value) -> None:
        """Swap an element with one below it. Registers and lanes cannot be indexed, so there each row is tried."""
        old = a[j, column]
        if self.width == 1 and not self.unrolled:
            a[j, column], a[other.cast(S64), column] = a[other.cast(S64), column], old
            return
        new = self.k.variable(old)
        for i in self.range(j + 1, a.shape.dims[0]):
            chosen, here = other.eq(self.number(i)), a[i, column]
            new.set(self.k.select(chosen, here, new.get()))
            a[i, column] = self.k.select(chosen, old, here)
        a[j, column] = new.get()
