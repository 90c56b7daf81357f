"""Sharing device memory with other libraries, with no copy: DLPack both ways, and `__cuda_array_interface__`."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from hlow.backends.gpu.runtime.driver import Driver
from hlow.errors import ArgumentError
from hlow.ir import Dims, DType, Shape
from hlow.ir.shapes import strides_of
from hlow.system.capsules import pointer_in

CPU, CUDA = 1, 2
NO_STREAM, DEFAULT_STREAM = -1, 1
READ_ONLY, IS_COPIED = 1, 2

_SMALL_FLOATS = ("F8E3M4", "F8E4M3", "F8E4M3B11FNUZ", "F8E4M3FN", "F8E4M3FNUZ", "F8E5M2", "F8E5M2FNUZ", "F8E8M0FNU")
_CODES = {x: {"s": 0, "u": 1, "f": 2, "c": 5, "p": 6}[x.kind] for x in DType if x.bits >= 8 or x is DType.PRED}
_CODES |= {DType.BF16: 4} | {DType[name]: 7 + i for i, name in enumerate(_SMALL_FLOATS)}
_TYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _CODES.items()}
_VERSIONED_HEADER = 32  # bytes ahead of the tensor in a DLManagedTensorVersioned

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("dims", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Foreign(NamedTuple):
    """Another library's array. Its memory lasts as long as `owner`."""

    shape: Shape
    address: int
    strides: Dims  # in elements
    owner: object

    @property
    def is_row_major(self) -> bool:
        dims = self.shape.dims
        return not self.shape.size or all(n == 1 or a == b for n, a, b in zip(dims, self.strides, strides_of(dims)))


def _tensor_in(capsule: object) -> _Tensor:
    is_versioned = _capsule_name(capsule) == b"dltensor_versioned"
    if not is_versioned and _capsule_name(capsule) != b"dltensor":
        raise ArgumentError("this capsule is not DLPack's, or has been consumed already")
    return _Tensor.from_address(pointer_in(capsule) + (_VERSIONED_HEADER if is_versioned else 0))


def export(array: Any, address: int, device: tuple[int, int], max_version: Any) -> object:
    """A capsule that keeps an array alive.

    NumPy makes it, for a stand-in whose memory it never touches, since only a deleter written in C is safe to call
    from any thread and at exit. What NumPy cannot say is then corrected.
    """
    dtype = DType.of(array.dtype)
    if dtype not in _CODES:
        raise BufferError(f"DLPack packs {dtype} elements, and hlow keeps each in a byte")
    kind = f"{'c' if dtype.is_complex else 'u'}{dtype.itemsize}"
    interface = {"version": 3, "shape": array.shape, "typestr": np.dtype(kind).str, "data": (address, False)}
    stand_in = np.asarray(SimpleNamespace(__array_interface__=interface, array=array))
    capsule = stand_in.__dlpack__(max_version=max_version) if max_version else stand_in.__dlpack__()
    tensor = _tensor_in(capsule)
    tensor.device[:], tensor.code = device, _CODES[dtype]
    return capsule


def set_flags(capsule: object, flags: int) -> None:
    """Only a versioned capsule has any. They end its header."""
    if _capsule_name(capsule) == b"dltensor_versioned":
        ctypes.c_uint64.from_address(pointer_in(capsule) + _VERSIONED_HEADER - 8).value = flags


def borrow(value: Any, driver: Driver) -> Foreign | None:
    """A value that lies in this CUDA device's memory; the driver's queue then waits for the work that fills it."""
    if hasattr(value, "__dlpack_device__"):
        return _from_dlpack(value, driver) if tuple(value.__dlpack_device__()) == driver.dlpack_device else None
    return _from_interface(value, driver) if hasattr(value, "__cuda_array_interface__") else None


def _from_dlpack(value: Any, driver: Driver) -> Foreign:
    try:
        capsule = value.__dlpack__(stream=driver.stream)
    except (BufferError, RuntimeError, TypeError) as error:
        raise ArgumentError(f"a {type(value).__name__} cannot be shared through DLPack: {error}") from error
    return foreign_in(capsule)


def device_in(capsule: object) -> tuple[int, int]:
    kind, number = _tensor_in(capsule).device
    return kind, number


def foreign_in(capsule: object) -> Foreign:
    tensor = _tensor_in(capsule)  # the capsule is held, not consumed, so dropping it calls its deleter
    if (dtype := _TYPES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        raise ArgumentError(f"hlow has no element type for DLPack's code {tensor.code} with {tensor.bits} bits")
    dims = tuple(tensor.dims[: tensor.rank])
    strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides else strides_of(dims)
    return Foreign(Shape(dtype, dims), tensor.data + tensor.byte_offset, strides, capsule)


def _from_interface(value: Any, driver: Driver) -> Foreign:
    interface = value.__cuda_array_interface__
    try:
        dtype, address = np.dtype(interface["typestr"]), int(interface["data"][0])
        shape, strides = Shape(DType.of(dtype), interface["shape"]), interface.get("strides")
    except (LookupError, TypeError, ValueError) as error:
        raise ArgumentError(f"a {type(value).__name__} has a faulty __cuda_array_interface__: {error!r}") from error
    if shape.size and not driver.reaches(address):
        raise ArgumentError(f"a {type(value).__name__} is not in the memory of {driver.name}; move it there first")
    if interface.get("mask") is not None or not dtype.isnative or any(n % dtype.itemsize for n in strides or ()):
        raise ArgumentError("a CUDA array must have no mask, the machine's byte order, and strides of whole elements")
    if stream := interface.get("stream"):
        driver.follow(stream)
    strides = tuple(n // dtype.itemsize for n in strides) if strides else strides_of(shape.dims)
    return Foreign(shape, address, strides, value)
