"""Reference-counted memory, behind each of the plug-in's handles: buffers' contents, executables and errors.

jaxlib drops handles on any thread, and even while Python shuts down, so dropping never takes the GIL. Storage that
owns a Python object is put on a lock-free list instead, which Python releases when it next gets the chance.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from hlow.backends.cpu.runtime.allocator import allocate, release
from hlow.buffers.alignment import ALIGNMENT
from hlow.errors import DeviceError
from hlow.ir.dtypes import S32
from hlow.llvm.runtime_functions import Function, RuntimeFunction, address_of
from hlow.llvm.structs import Bytes, Field, Struct
from hlow.llvm.values import Value


class Storage(Struct):
    references = Field(atomic=True)
    data = Field()  # `inline`, memory of the owned object's, or 0 while the contents are only on a GPU
    owned = Field()  # a Python object, or 0
    next = Field()  # among the pending releases
    written_by = Field()  # the ticket of the last queued job to write it, or 0
    used_by = Field()  # and of the last to read or write it
    inline = Bytes(0, align=ALIGNMENT)


class PendingReleases(Struct):
    first = Field(atomic=True)
    is_scheduled = Field(atomic=True)  # from when Python is asked to release them until it has


_PENDING = PendingReleases.singleton()


def new_storage(k: RuntimeFunction, nbytes: Value) -> Value:
    """Storage with one reference, or 0 if there is no memory for it."""
    storage = Storage(k.call(allocate, nbytes + Storage.nbytes))
    k.return_if(storage.address.eq(0), 0)
    k.store(storage.field_address("references"), 1)
    storage.fill(data=storage.inline, owned=0, written_by=0, used_by=0)
    return k.word(storage.address)


def incref(k: RuntimeFunction, address: Value) -> None:
    k.atomic_rmw("add", Storage(address).field_address("references"), 1)


def decref(k: RuntimeFunction, address: Value) -> None:
    storage = Storage(address)
    pending = _PENDING.seen_by(k)
    k.return_if(address.eq(0), 0)
    k.return_if(k.atomic_rmw("sub", storage.field_address("references"), 1) > 1, 0)
    with k.when(storage.owned.eq(0)):
        k.return_(k.call(release, address))
    first = k.variable(k.word(0))
    with k.repeat() as leave_if:
        first.set(pending.first)
        storage.next = first.get()
        leave_if(k.compare_and_swap(pending.field_address("first"), first.get(), address))
    k.return_if((k.call("Py_IsInitialized") & 1).eq(0), 0)
    k.return_if(~k.compare_and_swap(pending.field_address("is_scheduled"), 0, 1), 0)
    with k.when(k.call("Py_AddPendingCall", k.address_of(_release_all), 0, returns=S32).ne(0)):
        pending.is_scheduled = 0


def _release_all(k: RuntimeFunction, unused: Value) -> None:
    """With those that come meanwhile: under a tracer, Python 3.11 hangs if a pending call is added during another."""
    pending = _PENDING.seen_by(k)
    with k.repeat() as leave_if:
        k.call(release_pending, 0)
        pending.is_scheduled = 0
        leave_if(pending.first.eq(0))
        leave_if(~k.compare_and_swap(pending.field_address("is_scheduled"), 0, 1))


def release_pending(k: RuntimeFunction, unused: Value) -> None:
    """The GIL must be held."""
    rest = k.variable(k.atomic_rmw("xchg", _PENDING.seen_by(k).field_address("first"), 0))
    with k.repeat() as leave_if:
        storage = Storage(rest.get())
        leave_if(storage.address.eq(0))
        rest.set(storage.next)
        k.call("Py_DecRef", storage.owned)
        k.call(release, storage.address)


@functools.cache
def from_python(function: Function) -> Callable[[int], int]:
    """A runtime function of one argument, to call with the GIL held."""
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
