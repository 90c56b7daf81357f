"""PJRT's buffers. jaxlib calls these functions with its own locks held, so the usual ones never wait for the GIL."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from hlow.backends.cpu.runtime.loader import array_at
from hlow.ir import Shape
from hlow.ir.dtypes import BY_TEXT, S32, U8
from hlow.ir.records import dataclass
from hlow.ir.trees import Array
from hlow.jax.pjrt.errors import DELETED, OUT_OF_MEMORY, UNIMPLEMENTED, Args, ask_python
from hlow.jax.pjrt.storage import Storage, decref, incref, new_storage, object_at, own
from hlow.jax.pjrt.work_queue import READY, is_busy, wait_for
from hlow.llvm.runtime_functions import WORD, RuntimeFunction, Word, address_in, immortal
from hlow.llvm.structs import Bytes, Field, Struct, Words, words_at
from hlow.llvm.symbols import Symbol
from hlow.llvm.values import Value
from hlow.runtime.devices import backend_of

_BUSY = 1  # in place of a buffer's storage, while a thread takes a reference to it

# By PJRT's number for each.
ELEMENT_TYPES = [
    BY_TEXT.get(name)
    for name in """invalid pred s8 s16 s32 s64 u8 u16 u32 u64 f16 f32 f64 bf16 c64 c128 f8e5m2 f8e4m3fn f8e4m3b11fnuz
    f8e5m2fnuz f8e4m3fnuz s4 u4 token s2 u2 f8e4m3 f8e3m4 f8e8m0fnu f4e2m1fn s1 u1 f6e2m3fn f6e3m2fn""".split()  # noqa: SIM905
]
_ITEMSIZES = Symbol("item sizes", immortal(Words(dtype.itemsize if dtype else -1 for dtype in ELEMENT_TYPES)).address)


class BufferShape(Struct):
    type = Field()
    size = Field()  # in bytes
    dims = Field()
    rank = Field()


class PjrtBuffer(BufferShape):
    storage = Field(atomic=True)  # 0 once deleted
    device = Field()  # the memory that it is in
    external = Field()  # the storage that external references hold
    own_dims = Bytes(0)


class FromHostArgs(Args):
    data = Field()
    type = Field(S32)
    dims = Field()
    rank = Field()
    strides = Field()
    stride_count = Field()
    semantics = Field()
    device = Field()
    memory = Field()  # either of the two may be given
    layout = Field()
    event = Field()
    buffer = Field()


class ToHostArgs(Args):
    layout = Field()
    destination = Field()
    size = Field()
    event = Field()


class CopyArgs(Args):
    where = Field()
    copy = Field()


class QueryArgs(Args):
    answer = Field()


def new_buffer(k: RuntimeFunction, like: Value, storage: Value, device: Value) -> Value:
    """A buffer that takes over a reference to `storage`; or 0, with that dropped, if there is no memory."""
    shape = BufferShape(like)
    buffer = PjrtBuffer(k.call("malloc", shape.rank * WORD + PjrtBuffer.nbytes))
    with k.when(buffer.address.eq(0)):
        k.call(decref, storage)
        k.return_(0)
    buffer.fill(type=shape.type, size=shape.size, dims=buffer.own_dims, rank=shape.rank, external=0)
    buffer.device = device
    k.store(buffer.field_address("storage"), storage)
    k.call("memcpy", buffer.own_dims, shape.dims, shape.rank * WORD)
    return k.word(buffer.address)


def borrow(k: RuntimeFunction, address: Value) -> Value:
    """A new reference to a buffer's storage, or 0 if it is deleted."""
    storage = k.call(_claim, address)
    with k.when(storage.ne(0)):
        incref(k, storage)
    PjrtBuffer(address).storage = storage
    return storage


def empty(k: RuntimeFunction, address: Value) -> None:
    storage = k.call(_claim, address)
    PjrtBuffer(address).storage = 0
    k.call(decref, storage)


def discard(k: RuntimeFunction, address: Value) -> None:
    with k.when(address.ne(0)):
        k.call(decref, PjrtBuffer(address).storage)
        k.call("free", address)


def duplicate(k: RuntimeFunction, address: Value, storage: Value, result: Value) -> Word:
    """Put a copy of a buffer's storage in the word at `result`. Gives an error or 0."""
    error = k.call(_bring_to_host, address, storage)
    k.return_if(error.ne(0), error)
    k.call(wait_for, Storage(storage).written_by)
    size = PjrtBuffer(address).size
    copy = k.call(new_storage, size)
    k.return_if(copy.eq(0), OUT_OF_MEMORY)
    k.call("memcpy", Storage(copy).data, Storage(storage).data, size)
    k.store(result, copy)
    return 0


def ready_event(k: RuntimeFunction, address: Value) -> Value:
    k.return_if(~is_busy(k), READY)
    storage = Storage(k.call(borrow, address))
    k.return_if(storage.address.eq(0), READY)
    event: Value = storage.written_by + READY
    k.call(decref, storage.address)
    return event


def _claim(k: RuntimeFunction, address: Value) -> None:
    """Spin until the buffer's storage can be swapped for `_BUSY`. Storing it back unlocks the buffer."""
    with k.repeat():
        storage = k.atomic_rmw("xchg", PjrtBuffer(address).field_address("storage"), _BUSY)
        k.return_if(storage.ne(_BUSY), storage)
        k.call("sched_yield")


def _bring_to_host(k: RuntimeFunction, address: Value, storage: Value) -> Value:
    k.return_if(Storage(storage).data.ne(0), 0)
    return ask_python(k, _download, storage)


def _borrow_on_host(k: RuntimeFunction, buffer: Value) -> Storage:
    """Emit `borrow`, for storage whose `data` is needed. The caller returns an error if it cannot be had."""
    storage = k.call(borrow, buffer)
    k.return_if(storage.eq(0), DELETED)
    error = k.call(_bring_to_host, buffer, storage)
    with k.when(error.ne(0)):
        k.call(decref, storage)
        k.return_(error)
    return Storage(storage)


# The API's functions.


def from_host(k: RuntimeFunction, arguments: Value) -> Word:
    given = FromHostArgs(arguments)
    k.return_if(given.type >= len(ELEMENT_TYPES), UNIMPLEMENTED)
    size = k.variable(k.load(given.type * WORD + _ITEMSIZES))
    is_dense = k.variable(k.word(1))
    k.return_if(size.get() < 0, UNIMPLEMENTED)
    with k.loop(0, given.rank) as i:
        offset = (given.rank - 1 - i) * WORD
        length = k.load(given.dims + offset)
        with k.when(given.stride_count.ne(0) & (length > 1)), k.when(k.load(given.strides + offset).ne(size.get())):
            is_dense.set(0)
        size.set(size.get() * length)
    shape = BufferShape(k.stack(BufferShape.nbytes // WORD))
    shape.fill(type=given.type, size=size.get(), dims=given.dims, rank=given.rank)
    storage = k.call(new_storage, size.get())
    k.return_if(storage.eq(0), OUT_OF_MEMORY)
    buffer = k.call(new_buffer, shape.address, storage, k.choose(given.memory.ne(0), given.memory, given.device))
    k.return_if(buffer.eq(0), OUT_OF_MEMORY)
    with k.when(is_dense.get().ne(0) | size.get().eq(0)):
        k.call("memcpy", Storage(storage).data, given.data, size.get())
    with k.otherwise():
        error = ask_python(k, _copy_strided, buffer, given.data, given.strides)
        with k.when(error.ne(0)):
            k.call(discard, buffer)
            k.return_(error)
    given.fill(event=READY, buffer=buffer)
    return 0


def to_host(k: RuntimeFunction, arguments: Value) -> None:
    given = ToHostArgs(arguments)
    size = PjrtBuffer(given.handle).size
    with k.when(given.destination.eq(0)):
        given.fill(size=size, event=READY)
        k.return_(0)
    storage = _borrow_on_host(k, given.handle)
    k.call(wait_for, storage.written_by)
    k.call("memcpy", given.destination, storage.data, k.min(size, given.size))
    k.call(decref, storage.address)
    given.event = READY


def copy(k: RuntimeFunction, arguments: Value) -> Word:
    given = CopyArgs(arguments)
    result = k.stack(1)
    storage = _borrow_on_host(k, given.handle)
    error = k.call(duplicate, given.handle, storage.address, result)
    k.call(decref, storage.address)
    k.return_if(error.ne(0), error)
    given.copy = k.call(new_buffer, given.handle, k.load(result), given.where)
    return k.choose(given.copy.eq(0), OUT_OF_MEMORY, 0)


def destroy(k: RuntimeFunction, arguments: Value) -> None:
    k.call(discard, Args(arguments).handle)


def delete(k: RuntimeFunction, arguments: Value) -> None:
    k.call(empty, Args(arguments).handle)


def is_deleted(k: RuntimeFunction, arguments: Value) -> None:
    query = QueryArgs(arguments)
    k.store(query.field_address("answer"), PjrtBuffer(query.handle).storage.eq(0), U8)


def pointer(k: RuntimeFunction, arguments: Value) -> None:
    query = QueryArgs(arguments)
    storage = _borrow_on_host(k, query.handle)
    query.answer = storage.data
    k.call(decref, storage.address)


def add_external_reference(k: RuntimeFunction, arguments: Value) -> None:
    buffer = PjrtBuffer(Args(arguments).handle)
    buffer.external = _borrow_on_host(k, buffer.address).address


def drop_external_reference(k: RuntimeFunction, arguments: Value) -> None:
    k.call(decref, PjrtBuffer(Args(arguments).handle).external)


# What Python does for them.


@dataclass
class DeviceContents:
    """The Python side of storage: an array on some device, and its copy on the host. Either may be missing."""

    on_device: Any
    on_host: Array | None = None


_LOCK = threading.RLock()


def set_contents(storage: Storage, on_device: Any) -> None:
    """Give storage that has none yet its array on the device."""
    with _LOCK:
        if not storage.owned:
            own(storage, DeviceContents(on_device))


def on_device(storage: Storage, shape: Shape, device: str, *, stays: bool = True) -> Any:
    """Its contents as that device takes them. A copy made for this is kept there if it `stays`."""
    if device == "cpu":
        return array_at(storage.data, shape)
    if not storage.owned and stays:
        set_contents(storage, backend_of(device).put(array_at(storage.data, shape), device))
    array = object_at(storage.owned).on_device if storage.owned else None
    return backend_of(device).put(array_at(storage.data, shape), device) if array is None else array


def move_to_host(storage: Storage) -> None:
    _download(storage.address)
    object_at(storage.owned).on_device = None


def shape_of(buffer: BufferShape) -> Shape:
    dtype = ELEMENT_TYPES[buffer.type]
    assert dtype is not None
    return Shape(dtype, words_at(buffer.dims, buffer.rank))


def strided_array_at(address: int, shape: Shape, strides: Sequence[int], owner: object = None) -> Array:
    """A view whose elements are mere bytes. The strides are in bytes too."""
    kind = f"|V{shape.dtype.itemsize}"
    if not shape.size:
        return np.empty(shape.dims, kind)
    interface = {
        "version": 3,
        "typestr": kind,
        "shape": shape.dims,
        "strides": tuple(strides),
        "data": (address, False),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def _download(address: int) -> None:
    storage = Storage(address)
    contents: DeviceContents = object_at(storage.owned)
    with _LOCK:
        if contents.on_host is None:
            contents.on_host = np.require(contents.on_device, requirements=["C", "A", "W"])
        storage.data = address_in(contents.on_host)


def _copy_strided(address: int, data: int, strides: int) -> None:
    buffer = PjrtBuffer(address)
    shape = shape_of(buffer)
    source = strided_array_at(data, shape, words_at(strides, shape.rank))
    array_at(Storage(buffer.storage).data, shape).view(source.dtype)[...] = source
