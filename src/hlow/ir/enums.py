"""Enumerations whose members are quick to read, as every pass does several times for each instruction."""

from __future__ import annotations

from enum import Enum, EnumType
from typing import TypeVar

E = TypeVar("E", bound=type[Enum])

_KEPT = "__bool__ __call__ __contains__ __getitem__ __iter__ __len__ __members__ __repr__ __reversed__"
_Finished = type("_Finished", (type,), {name: vars(EnumType)[name] for name in _KEPT.split()})


def quick_members(cls: E) -> E:
    """Python 3.11's metaclass has a `__getattr__`, which makes `Op.ADD` five times as slow. Swap it for one without."""
    if "__getattr__" in vars(EnumType):
        cls.__class__ = _Finished  # type: ignore[method-assign]
    return cls
