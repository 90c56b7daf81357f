"""Counted memory, which lies behind each of the plug-in's handles: buffers' contents, executables and errors.

jaxlib drops handles on any thread, and even while Python shuts down, so dropping never takes the GIL. Storage that
owns a Python object is put in a graveyard instead, which Python empties when it next gets the chance.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from hlow.codegen.values import Value
from hlow.errors import DeviceError
from hlow.native.memory import allocate, release
from hlow.native.records import Field, Record, Space
from hlow.native.routines import Function, Routine, address_of
from hlow.target.alignment import ALIGNMENT


class Storage(Record):
    references = Field(atomic=True)
    data = Field()  # `inline`, memory of the owned object's, or 0 while the contents are only on a GPU
    owned = Field()  # a Python object, or 0
    next = Field()  # in the graveyard
    inline = Space(0, align=ALIGNMENT)


class Graveyard(Record):
    first = Field(atomic=True)


GRAVEYARD = Graveyard.forever()


def new_storage(k: Routine, nbytes: Value) -> Value:
    """Storage with one reference, or 0 if there is no memory for it."""
    storage = Storage(k.call(allocate, nbytes + Storage.nbytes))
    k.give_if(storage.address.eq(0), 0)
    k.store(storage.place_of("references"), 1)
    storage.fill(data=storage.inline, owned=0)
    return k.word(storage.address)


def hold(k: Routine, address: Value) -> None:
    k.update("add", Storage(address).place_of("references"), 1)


def drop(k: Routine, address: Value) -> None:
    storage, graveyard = Storage(address), GRAVEYARD.seen_by(k)
    k.give_if(address.eq(0), 0)
    k.give_if(k.update("sub", storage.place_of("references"), 1) > 1, 0)
    with k.when(storage.owned.eq(0)):
        k.give(k.call(release, address))
    first = k.variable(k.word(0))
    with k.repeat() as leave_if:
        first.set(graveyard.first)
        storage.next = first.get()
        leave_if(k.replace(graveyard.place_of("first"), first.get(), address))
    with k.when(first.get().eq(0) & (k.call("Py_IsInitialized") & 1).ne(0)):
        k.call("Py_AddPendingCall", k.address_of(empty_graveyard), 0)


def empty_graveyard(k: Routine, unused: Value) -> None:
    """The GIL must be held."""
    rest = k.variable(k.update("xchg", GRAVEYARD.seen_by(k).place_of("first"), 0))
    with k.repeat() as leave_if:
        storage = Storage(rest.get())
        leave_if(storage.address.eq(0))
        rest.set(storage.next)
        k.call("Py_DecRef", storage.owned)
        k.call(release, storage.address)


@functools.cache
def from_python(function: Function) -> Callable[[int], int]:
    """A routine of one argument, to call with the GIL held."""
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address_of(function))


def make_storage(nbytes: int) -> Storage:
    if not (address := from_python(new_storage)(nbytes)):
        raise DeviceError(f"out of memory for {nbytes} bytes")
    return Storage(address)


def own(storage: Storage, thing: object) -> None:
    """Keep a Python object for as long as the storage lasts."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    storage.owned = id(thing)


def object_at(address: int) -> Any:
    return ctypes.cast(address, ctypes.py_object).value
