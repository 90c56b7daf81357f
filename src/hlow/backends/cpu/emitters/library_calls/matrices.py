"""Real and complex matrices in scratch memory, one in each lane, and outlined kernels that take them at any size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from hlow.backends.cpu.emitters.library_calls.lanes import Int, Vectors
from hlow.ir import DType
from hlow.ir.dtypes import S64
from hlow.ir.records import dataclass
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value


class Number:
    """A real number is one part, and a complex one two, so that an algorithm is written once for both."""

    def __init__(self, parts: Iterable[Value]) -> None:
        self.parts = tuple(parts)
        self.real = self.parts[0]

    def __str__(self) -> str:
        return ", ".join(map(str, self.parts))

    def as_parameter_of(self, k: Kernel) -> Number:
        return self.map(lambda part: part.as_parameter_of(k))

    def map(self, function: Callable[[Value], Value]) -> Number:
        return Number(map(function, self.parts))

    def __neg__(self) -> Number:
        return self.map(lambda part: -part)

    def __mul__(self, other: Number | Value | float) -> Number:
        if not isinstance(other, Number):
            return self.map(lambda part: part * other)
        return (self * other.real)._plus_turned(self, other)

    def __truediv__(self, other: Number) -> Number:
        if len(other.parts) == 1:
            return self.map(lambda part: part / other.real)
        scale = 1 / unit_of(other.magnitude())  # so that its square is in range
        scaled = other * scale
        square = scaled.square()
        return self * scale * scaled.conjugate().map(lambda part: part / square).where(~square.eq(math.inf), 0)

    def plus_product(self, x: Number, y: Number) -> Number:
        k = self.real.kernel
        return Number(k.multiply_add(part, y.real, total) for part, total in zip(x.parts, self.parts))._plus_turned(
            x, y
        )

    def _plus_turned(self, x: Number, y: Number) -> Number:
        """Add the product of `x` with the imaginary part of `y`."""
        if len(y.parts) == 1:
            return self
        k, (real, imag) = self.real.kernel, x.parts
        return Number(k.multiply_add(part, y.parts[1], total) for part, total in zip((-imag, real), self.parts))

    def conjugate(self) -> Number:
        return Number([self.real, *[-imag for imag in self.parts[1:]]])

    def magnitude(self) -> Value:
        """The sum of the parts' sizes, which is what LAPACK pivots on."""
        return sum(map(abs, self.parts[1:]), abs(self.real))

    def square(self) -> Value:
        """Of the absolute value."""
        return sum((imag * imag for imag in self.parts[1:]), self.real * self.real)

    def where(self, mask: Value, otherwise: Number | float) -> Number:
        others: Iterable[Value | float] = otherwise.parts if isinstance(otherwise, Number) else (otherwise, 0)
        return Number(mask.kernel.select(mask, part, other) for part, other in zip(self.parts, others))


class Sum:
    """A number that changes."""

    def __init__(self, k: Kernel, initial: Number) -> None:
        self._parts = [k.variable(part) for part in initial.parts]

    def get(self) -> Number:
        return Number(part.get() for part in self._parts)

    def set(self, value: Number) -> None:
        for variable, part in zip(self._parts, value.parts):
            variable.set(part)

    def add_product(self, x: Number, y: Number) -> None:
        self.set(self.get().plus_product(x, y))


@dataclass(frozen=True)
class Matrix:
    """Each element is a vector, or two side by side if it is complex. One index picks from the first column."""

    pointer: Pointer
    dtype: DType
    lanes: int
    down: Int  # bytes
    across: Int

    @staticmethod
    def packed(pointer: Pointer, dtype: DType, lanes: int, rows: int) -> Matrix:
        """By columns."""
        return Matrix(pointer, dtype, lanes, dtype.itemsize * lanes, dtype.itemsize * lanes * rows)

    def __str__(self) -> str:
        return ", ".join(map(str, [self.pointer, *[self.pointer.k.as_value(x, S64) for x in (self.down, self.across)]]))

    def as_parameter_of(self, k: Kernel) -> Matrix:
        return replace(self, pointer=Pointer.parameter(k), down=k.parameter(S64), across=k.parameter(S64))

    def corner(self, row: Int, column: Int = 0) -> Matrix:
        """What lies below and to the right of an element, and that element."""
        pointer = self.pointer
        for count, stride in (column, self.across), (row, self.down):
            pointer = pointer if isinstance(count, int) and not count else pointer.at(count * stride)
        return Matrix(pointer, self.dtype, self.lanes, self.down, self.across)

    def transposed(self) -> Matrix:
        return replace(self, down=self.across, across=self.down)

    def reversed(self, rows: int, columns: int = 1) -> Matrix:
        return replace(self.corner(rows - 1, columns - 1), down=-self.down, across=-self.across)

    def parts(self) -> list[Matrix]:
        """A real matrix for each part."""
        real = self.dtype.real
        starts = range(0, self.dtype.itemsize * self.lanes, real.itemsize * self.lanes)
        return [Matrix(self.pointer.at(start), real, self.lanes, self.down, self.across) for start in starts]

    def number(self, real: Value | float) -> Number:
        k, dtype = self.pointer.k, self.dtype.real
        return Number(k.as_value(part, dtype).splat(self.lanes) for part in (real, 0)[: 1 + self.dtype.is_complex])

    def __getitem__(self, at: Int | tuple[Int, Int]) -> Number:
        return Number(part.pointer.load(part.dtype, self.lanes) for part in self._at(at).parts())

    def __setitem__(self, at: Int | tuple[Int, Int], value: Number | Value | float) -> None:
        number = value if isinstance(value, Number) else self.number(value)
        for place, part in zip(self._at(at).parts(), number.parts, strict=True):
            place.pointer.store(part)

    def _at(self, at: Int | tuple[Int, Int]) -> Matrix:
        return self.corner(*at) if isinstance(at, tuple) else self.corner(at)


def vectors_of(column: Matrix) -> Vectors:
    """The real numbers of a column, in order, and then of any that follow with no gap."""
    return Vectors.packed(column.pointer, column.dtype.real, column.lanes)


def outlined(emit: Callable[..., None]) -> Callable[..., None]:
    """Calling `emit(k, matrix, ...)` then calls one function for all sizes. The matrix's type settles the rest."""

    def call(k: Kernel, matrix: Matrix, *others: Any) -> None:
        arguments = [k.constant(x, S64) if isinstance(x, int) else x for x in others]
        k.call_outlined(f"lanes.{emit.__name__}.{matrix.dtype}x{matrix.lanes}", emit, matrix, *arguments)

    return call


def unit_of(size: Value) -> Value:
    """The power of two at or below a size, kept such that it and its reciprocal are normal numbers."""
    k, info = size.kernel, size.dtype.finfo
    bits = size.bitcast(DType.integer(size.dtype.bits, signed=True))
    power = (bits & (-1 << info.nmant)).bitcast(size.dtype)
    return k.min(k.max(power, float(info.tiny)), 1 / float(info.tiny))
