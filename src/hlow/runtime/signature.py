"""What a program takes and gives, and how a caller's values are made to fit."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hlow.errors import ArgumentError, counted
from hlow.ir import DType, Module, Shape
from hlow.ir.shapes import UNKNOWN
from hlow.ir.trees import Array

# The kinds of element that each of Python's numbers may stand for.
_NUMBER_KINDS = {bool: "p", int: "sufc", float: "fc", complex: "c"}


@dataclass(frozen=True)
class ArraySpec:
    """An input or an output. Along the `dynamic` axes its `shape` is only a bound; a symbolic size is -1."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    dynamic: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.name}: {Shape(DType.of(self.dtype), self.shape, dynamic=self.dynamic)}"


class ProgramSignature:
    def __init__(self, module: Module) -> None:
        self.shapes = [leaf for shape in module.entry.parameter_shapes for leaf in shape.leaves()]
        self.inputs = _specs(self.shapes, module.input_names, "arg")
        self.outputs = _specs(module.entry.result_shape.leaves(), module.output_names, "out")
        self._numbers = {spec.name: i for i, spec in enumerate(self.inputs)}

    def number_of(self, which: object) -> int:
        """An input's position, from its name or its position."""
        if isinstance(which, str) and which in self._numbers:
            return self._numbers[which]
        if isinstance(which, int | np.integer) and not isinstance(which, bool) and 0 <= which < len(self.inputs):
            return int(which)
        raise ArgumentError(f"there is no argument {which!r}; the program takes {self._listing()}")

    def numbers_of(self, inputs: Iterable[object]) -> frozenset[int]:
        return frozenset(map(self.number_of, inputs))

    def bind(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        """A value for each input, in order."""
        if len(positional) == len(self.inputs) and not named:
            return positional
        if len(positional) > len(self.inputs):
            raise ArgumentError(f"the program takes {self._listing()}, but was given {len(positional)}")
        values = dict(enumerate(positional))
        for name, value in named.items():
            if (number := self.number_of(name)) in values:
                raise ArgumentError(f"argument {name} was given both by position and by name")
            values[number] = value
        if missing := [spec.name for i, spec in enumerate(self.inputs) if i not in values]:
            raise ArgumentError(f"argument {missing[0]} is missing; the program takes {self._listing()}")
        return [values[i] for i in range(len(values))]

    def conform(self, number: int, value: Any) -> Array:
        """An argument as a contiguous, aligned NumPy array with the machine's byte order. It is copied if need be."""
        dtype = self.shapes[number].dtype
        if type(value) in _NUMBER_KINDS and dtype.kind in _NUMBER_KINDS[type(value)]:
            if not _holds(dtype, value):
                name = self.inputs[number].name
                raise ArgumentError(f"argument {name} is {dtype.numpy}, which cannot hold this number")
            value = np.asarray(value, dtype.numpy)
        array = value if type(value) is np.ndarray else as_numpy(value, f"argument {self.inputs[number].name}")
        self.check(number, array.dtype, array.shape)
        if array.dtype is dtype.numpy and array.flags.c_contiguous and array.flags.aligned:
            return array
        return np.require(array, dtype.numpy, ["C", "A"])

    def check(self, number: int, dtype: np.dtype[Any], dims: tuple[int, ...]) -> None:
        shape = self.shapes[number]
        fits = dims == shape.dims or shape.has_room_for(dims)
        if not fits or (dtype is not shape.dtype.numpy and dtype.name != shape.dtype.numpy.name):
            sizes = ["?" if n == UNKNOWN else f"<={n}" if d in shape.dynamic else n for d, n in enumerate(shape.dims)]
            wanted, given = _spelled(shape.dtype.numpy, sizes), _spelled(dtype, dims)
            raise ArgumentError(f"argument {self.inputs[number].name} must be {wanted}, not {given}")

    def _listing(self) -> str:
        names = [spec.name for spec in self.inputs]
        shown = ", ".join(names if len(names) <= 8 else [*names[:8], "..."])
        return counted(len(names), "argument") + (f" ({shown})" if names else "")


def _holds(dtype: DType, number: Any) -> bool:
    """Whether a Python number is within a type's range, or rounds into it."""
    if dtype.kind not in "fc":
        return type(number) is bool or bool(dtype.min <= number <= dtype.max)
    return all(abs(part) < _overflow_of(dtype.real) or not abs(part) < math.inf for part in (number.real, number.imag))


@functools.cache
def _overflow_of(dtype: DType) -> float:
    """Halfway from a float type's largest value to where the next would be; for f64, just past the largest."""
    largest = float(dtype.finfo.max)
    halfway = largest + math.ldexp(1, math.frexp(largest)[1] - dtype.finfo.nmant - 2)
    return halfway if halfway < math.inf else int(largest) + 1


def as_numpy(value: Any, what: str) -> Array:
    """Any array as NumPy's, without a copy where that can be done."""
    if isinstance(value, np.ma.MaskedArray):
        raise ArgumentError(f"{what} is a masked array, and its mask would be ignored; pass its `filled()` instead")
    failure = None
    # `__array__` comes first because DLPack, as NumPy reads it, lacks the narrow floats.
    for protocol in "__array__", "__array_interface__", "__dlpack__":
        if hasattr(value, protocol):
            try:
                return np.from_dlpack(value) if protocol == "__dlpack__" else np.asarray(value)
            except Exception as error:
                failure = failure or error
    if failure:
        raise ArgumentError(f"{what} cannot be read as an array: {failure}") from failure
    if type(value) in _NUMBER_KINDS:
        return np.asarray(value)
    raise ArgumentError(f"{what} must be an array, not {type(value).__name__}")


def _spelled(dtype: np.dtype[Any], sizes: Iterable[object]) -> str:
    return f"{dtype.name}[{','.join(map(str, sizes))}]"


def _specs(shapes: Iterable[Shape], names: Sequence[str], stem: str) -> tuple[ArraySpec, ...]:
    specs, taken = [], set()
    for i, shape in enumerate(shapes):
        name = (names[i] if names else "") or f"{stem}{i}"
        while name in taken:
            name += f"_{i}"
        taken.add(name)
        specs.append(ArraySpec(name, shape.dtype.numpy, shape.dims, shape.dynamic))
    return tuple(specs)
