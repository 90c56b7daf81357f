"""Dataclasses and named tuples that are quick to define, for the many that a process's first compile imports.

The standard ones compile source text, for up to six methods or for each field's type, which takes longer than the rest
of a module's import. These compile only the constructor. `frozen` is left for the type checker to enforce, so instances
are quicker to make too.
"""

from __future__ import annotations

import dataclasses
from collections import namedtuple
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar, dataclass_transform, overload

T = TypeVar("T")


class _NamedTupleType(type):
    def __new__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
        if not bases:
            return super().__new__(cls, name, bases, body)
        fields = body["__annotations__"]
        made = namedtuple(name, fields, defaults=[body[each] for each in fields if each in body])  # type: ignore[misc]
        for key in body.keys() - fields:
            setattr(made, key, body[key])
        return made


if TYPE_CHECKING:
    from typing import NamedTuple as NamedTuple
else:
    NamedTuple = _NamedTupleType("NamedTuple", (), {})


@overload
def dataclass(cls: type[T], /) -> type[T]: ...
@overload
def dataclass(*, frozen: bool = False, eq: bool = True, kw_only: bool = False) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(field_specifiers=(dataclasses.field,))
def dataclass(cls: Any = None, /, *, frozen: bool = False, eq: bool = True, kw_only: bool = False) -> Any:
    if cls is None:
        return partial(dataclass, frozen=frozen, eq=eq, kw_only=kw_only)
    cls.__doc__ = cls.__doc__ or cls.__name__  # or one is made from its signature, slowly
    dataclasses.dataclass(cls, repr=False, eq=False, kw_only=kw_only)
    methods: dict[str, Any] = {"__repr__": _repr}
    if eq:
        values = attrgetter(*[each.name for each in dataclasses.fields(cls) if each.compare])
        methods["__eq__"] = lambda x, y: values(x) == values(y) if type(x) is type(y) else NotImplemented
        methods["__hash__"] = (lambda x: hash(values(x))) if frozen else None
    for name, method in methods.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return cls


def _repr(self: Any) -> str:
    shown = [f"{each.name}={getattr(self, each.name)!r}" for each in dataclasses.fields(self) if each.repr]
    return f"{type(self).__qualname__}({', '.join(shown)})"
