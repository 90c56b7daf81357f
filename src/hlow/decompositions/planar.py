"""A complex number as its two parts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Generic, Self, TypeVar

from hlow.ir.records import dataclass

Part = TypeVar("Part", bound=Any)


@dataclass(frozen=True)
class Planar(Generic[Part]):
    """The parts are instructions in a decomposition, and emitted values in a kernel."""

    real: Part
    imag: Part

    def __iter__(self) -> Iterator[Part]:
        return iter((self.real, self.imag))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Self) -> Self:
        return type(self)(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Self) -> Self:
        (a, b), (c, d) = self, other
        return type(self)(a * c - b * d, a * d + b * c)

    def __neg__(self) -> Self:
        return type(self)(-self.real, -self.imag)

    def map(self, function: Callable[[Part], Part]) -> Self:
        return type(self)(function(self.real), function(self.imag))

    def conjugate(self) -> Self:
        return type(self)(self.real, -self.imag)

    def times_i(self) -> Self:
        return type(self)(-self.imag, self.real)

    def over_i(self) -> Self:
        return type(self)(self.imag, -self.real)


def untangled(z: Planar[Part], mirror: Planar[Part], root: Planar[Part]) -> Planar[Part]:
    """Twice element j of a real transform, from elements j and -j of the transform of its neighbours paired up.

    With the root reflected in the imaginary axis, the same step leads back.
    """
    return z + mirror.conjugate() + ((z - mirror.conjugate()) * root).over_i()
