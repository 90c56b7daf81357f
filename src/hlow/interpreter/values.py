"""How the interpreter holds values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

from hlow.ir import Computation
from hlow.ir.trees import Array

Value = Any  # an array, a tuple of values, or None for a token


class Lanewise(Protocol):
    """A computation on scalars, applied to every element of some arrays of one shape."""

    @property
    def computation(self) -> Computation: ...

    def __call__(self, *arrays: Array) -> list[Array]: ...


def tuple_unless_one(arrays: Iterator[Array] | list[Array]) -> Value:
    """The result of a variadic op."""
    results = tuple(arrays)
    return results[0] if len(results) == 1 else results
