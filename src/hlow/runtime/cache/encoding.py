"""Shapes, shardings and attributes as JSON, for the headers of cache entries. Unlike a pickle, it can run nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hlow.ir import DType, Origin, Partitioning, Shape, TupleShape
from hlow.ir.attributes import Alias, Config
from hlow.ir.sharding import MeshAxis, Sharding

_RECORDS = Alias, Origin, Partitioning, Sharding
_MAKERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in (*_RECORDS, Config, MeshAxis, TupleShape)},
    "tuple": lambda *elements: elements,
    "Shape": lambda dtype, dims, layout, dynamic: Shape(DType[dtype], dims, layout, dynamic),
}


class UnencodableError(Exception):
    """A value is of a kind that is not kept, such as a computation."""


def encoded(value: Any) -> Any:
    """A scalar as it is, and anything else as a list: its kind, and then its parts."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    parts: tuple[Any, ...]
    match value:
        case Shape():
            parts = value.dtype.name, value.dims, value.layout, value.dynamic
        case TupleShape():
            parts = (value.elements,)
        case MeshAxis():
            parts = (value.positions,)
        case Config():
            parts = value.text, value.items
        case tuple() if type(value) in (tuple, *_RECORDS):
            parts = value
        case _:
            raise UnencodableError(type(value).__name__)
    return [type(value).__name__, *map(encoded, parts)]


def decoded(value: Any) -> Any:
    return _MAKERS[value[0]](*map(decoded, value[1:])) if isinstance(value, list) else value
