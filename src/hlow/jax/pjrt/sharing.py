"""Passing a buffer's memory to and from Python with no copy.

jaxlib passes only an address, which says nothing of who owns it. So the owner goes beside it, on the same thread.
"""

from __future__ import annotations

import copy
import ctypes
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from hlow.ir.dtypes import S32
from hlow.jax.pjrt import buffers
from hlow.jax.pjrt.buffers import BufferShape, DeviceContents, PjrtBuffer, QueryArgs, borrow, new_buffer
from hlow.jax.pjrt.devices import PjrtDevice
from hlow.jax.pjrt.errors import DELETED, OUT_OF_MEMORY, Args, ask_python
from hlow.jax.pjrt.storage import Storage, decref, from_python, incref, make_storage, own
from hlow.jax.pjrt.work_queue import READY, wait_for
from hlow.llvm.runtime_functions import WORD, RuntimeFunction, Word, address_in
from hlow.llvm.structs import Field
from hlow.llvm.values import Value

_beside = threading.local()


class ViewArgs(Args):
    data = Field()
    dims = Field()
    rank = Field()
    type = Field(S32)
    layout = Field()
    device = Field()
    on_delete = Field()
    on_delete_argument = Field()
    stream = Field()
    buffer = Field()
    memory = Field()


def viewing(array: Any, ask_for_view: Callable[[], Any]) -> Any:
    """Let the view that jaxlib asks for be of this row-major array, which is NumPy's or on a GPU."""
    _beside.offered = array
    try:
        return ask_for_view()
    finally:
        _beside.offered = None


def gpu_array_of(x: Any) -> Any:
    """The `hlow.Array` in a JAX array on a GPU. While it lasts, its memory is neither freed nor donated."""
    taken: list[Any] = []
    _beside.taken = taken
    try:
        x.unsafe_buffer_pointer()
    finally:
        _beside.taken = None
    return taken[0]


# The API's functions.


def view(k: RuntimeFunction, arguments: Value) -> Word:
    given = ViewArgs(arguments)
    shape, storage = BufferShape(k.stack(BufferShape.nbytes // WORD)), k.stack(1)
    shape.fill(type=given.type, dims=given.dims, rank=given.rank)
    error = ask_python(k, _store_offered, shape.address, storage)
    k.return_if(error.ne(0), error)
    given.buffer = k.call(new_buffer, shape.address, k.load(storage), given.memory)
    k.return_if(given.buffer.eq(0), OUT_OF_MEMORY)
    with k.when(given.on_delete.ne(0)):
        k.call(given.on_delete, given.data, given.on_delete_argument)  # the storage has an owner of its own
    return 0


def device_pointer(k: RuntimeFunction, arguments: Value) -> Value:
    handle = QueryArgs(arguments).handle
    with k.when(PjrtDevice(PjrtBuffer(handle).device).is_gpu_memory.eq(0)):
        k.call(wait_for, k.call(buffers.ready_event, handle) - READY)  # jaxlib waits for a view, but not for this
        k.return_(k.call(buffers.pointer, arguments))
    storage = k.call(borrow, handle)
    k.return_if(storage.eq(0), DELETED)
    error = ask_python(k, _point_into_gpu, arguments, storage)
    k.call(decref, storage)
    return error


# What Python does for them.


def _store_offered(shape: int, result: int) -> None:
    if (array := getattr(_beside, "offered", None)) is None:
        raise NotImplementedError("hlow views another library's memory only through DLPack")
    storage, is_on_host = make_storage(0), isinstance(array, np.ndarray)
    own(storage, DeviceContents(None, array) if is_on_host else DeviceContents(array))
    storage.data = address_in(array) if is_on_host else 0
    BufferShape(shape).size = array.nbytes
    ctypes.c_int64.from_address(result).value = storage.address


def _point_into_gpu(arguments: int, storage: int) -> None:
    from hlow.backends.gpu.runtime.array import address_of

    query = QueryArgs(arguments)
    buffer = PjrtBuffer(query.handle)
    array = buffers.on_device(
        Storage(storage), buffers.shape_of(buffer), f"cuda:{PjrtDevice(buffer.device).hardware_id}"
    )
    query.answer = address_of(array)
    if (taken := getattr(_beside, "taken", None)) is not None:
        taken.append(holder := copy.copy(array))
        from_python(incref)(storage)
        weakref.finalize(holder, from_python(decref), storage).atexit = False
