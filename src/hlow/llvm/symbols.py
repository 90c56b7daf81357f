"""Names for this process's addresses, so that machine code which refers to them can be linked into any other."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from enum import Enum
from types import FunctionType
from typing import Any

_OBJECT = "object "  # starts the name of a Python object's address
_PLAUSIBLE_ADDRESSES = range(1 << 32, 1 << 57)
_MS_ASYNC = 1

ADDRESSES: dict[str, int] = {}  # of each symbol, and each runtime function that has a name and is loaded


class Symbol(int):
    """An address that lasts for ever. Make it as its module is imported, so that it is there when code is linked."""

    name: str

    def __new__(cls, name: str, address: int) -> Symbol:
        symbol = super().__new__(cls, address)
        symbol.name, ADDRESSES[name] = name, address
        return symbol


def object_name(thing: Any) -> str:
    """The name of the address of a function or a class that is at the top level of its module."""
    name = f"{_OBJECT}{thing.__module__} {thing.__qualname__}"
    assert resolve(name) == id(thing), name
    return name


def resolve(name: str) -> int | None:
    """The address that a name has in this process, if it has one yet."""
    if name.startswith(_OBJECT) and name not in ADDRESSES:
        module, attribute = name.removeprefix(_OBJECT).split()
        if (thing := getattr(sys.modules.get(module), attribute, None)) is not None:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))  # native code may outlast the module
            ADDRESSES[name] = id(thing)
    return ADDRESSES.get(name)


@functools.cache
def function_name(function: object) -> str | None:
    """What tells one of hlow's own functions from all others in any process: its place, and what it closes over."""
    try:
        return _described(function, ())
    except _NamelessError:
        return None


class _NamelessError(Exception):
    pass


def _described(thing: object, callers: tuple[object, ...]) -> str:
    if isinstance(thing, Symbol):
        return f"&{thing.name}"
    if isinstance(thing, Enum):
        return f"{_described(type(thing), callers)}.{thing.name}"
    if thing is None or type(thing) in (bool, int, str):
        return repr(thing)
    if type(thing) is tuple:
        return f"({', '.join(_described(each, callers) for each in thing)})"
    if not isinstance(thing, type | FunctionType) or not thing.__module__.startswith("hlow."):
        raise _NamelessError
    place = f"{thing.__module__}.{thing.__qualname__}"
    if "<" not in place or thing in callers:
        return place
    if isinstance(thing, type) or "<lambda>" in place or thing.__defaults__ or thing.__kwdefaults__:
        raise _NamelessError
    captured = tuple(cell.cell_contents for cell in thing.__closure__ or ())
    return f"{place}:{thing.__code__.co_firstlineno}{_described(captured, (*callers, thing))}"


def is_mapped(number: int) -> bool:
    """Whether a number is an address of this process's. Low ones are let by, since sizes look like them."""
    if number not in _PLAUSIBLE_ADDRESSES:
        return False
    return not ctypes.pythonapi.msync(ctypes.c_void_p(number & -mmap.PAGESIZE), ctypes.c_size_t(1), _MS_ASYNC)
