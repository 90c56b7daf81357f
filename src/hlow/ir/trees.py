"""Nested values: an array, a tuple of values, or None for a token."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlow.errors import ExecutionError
from hlow.ir import AnyShape, DType, Node, Shape, TupleShape

Array = NDArray[Any]


def shape_of(array: Array) -> Shape:
    return Shape(DType.of(array.dtype), array.shape)


def flatten(value: Any) -> list[Any]:
    """The arrays in a value, depth first."""
    if isinstance(value, tuple):
        return [leaf for element in value for leaf in flatten(element)]
    return [] if value is None else [value]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple([map_leaves(function, element) for element in value])
    return None if value is None else function(value)


def unflatten(shape: AnyShape, arrays: Iterable[Any]) -> Any:
    """The value of this shape that holds these arrays."""
    remaining = iter(arrays)
    if isinstance(shape, TupleShape):
        return tuple([unflatten(element, remaining) for element in shape.elements])
    return None if shape.dtype is DType.TOKEN else next(remaining)


def store(value: Any, outputs: list[Array], node: Node, source: str) -> None:
    """Copy a value from outside into a node's results, if it has just their types and sizes."""
    try:
        arrays = [np.asarray(x) for x in flatten(value)]
    except ValueError:  # a ragged list
        arrays = [np.empty((), object)]
    found, wanted = ([(x.dtype.name, x.shape) for x in each] for each in (arrays, outputs))
    if found != wanted:
        raise ExecutionError(f"{source} gave {_describe(found)}, but the program takes {_describe(wanted)}", node.span)
    for output, array in zip(outputs, arrays):
        output[...] = array


def _describe(types: list[tuple[str, tuple[int, ...]]]) -> str:
    return ", ".join(f"{name}{list(dims)}" for name, dims in types) or "no array"


def in_numpy_type(array: Array) -> Array:
    """The same values in a type of NumPy's own."""
    dtype = DType.of(array.dtype)
    if dtype.is_narrow_float and dtype is not DType.F16:
        return array.astype(np.float32)
    return array.astype(np.int8 if dtype.is_signed else np.uint8) if dtype.is_integer and dtype.bits < 8 else array
