"""What generated code relies on in NumPy's C interface, and the check that this NumPy has it."""

from __future__ import annotations

import ctypes
import functools

import numpy as np

from hlow.errors import UnsupportedError
from hlow.ir.dtypes import S32
from hlow.llvm.runtime_functions import WORD, address_in
from hlow.llvm.structs import Bytes, Field, Struct, words_at
from hlow.system.capsules import pointer_in

CONTIGUOUS, ALIGNED, WRITEABLE = 0x1, 0x100, 0x400  # an array's flags
_ABI_VERSION = 0x02000000  # NumPy changes it if a slot moves
_GET_ABI_VERSION, _ARRAY_TYPE, _DESCR_TYPE, NEW_FROM_DESCR, SET_BASE_OBJECT = 0, 2, 3, 94, 282  # the table's slots


class NumpyArray(Struct):
    """PyArrayObject."""

    head = Bytes(object.__basicsize__ - WORD)
    type = Field()
    data = Field()
    rank = Field(S32)
    dims = Field()
    strides = Field()
    base = Field()
    dtype = Field()
    flags = Field(S32)


@functools.cache
def api_table() -> list[int]:
    """The addresses in NumPy's table, PyArray_API."""
    try:
        address = pointer_in(np._core._multiarray_umath._ARRAY_API)  # type: ignore[attr-defined]
    except (AttributeError, ValueError):
        raise _unknown("table of C functions") from None
    first = words_at(address, _DESCR_TYPE + 1)
    if (first[_ARRAY_TYPE], first[_DESCR_TYPE]) != (id(np.ndarray), id(np.dtype)):
        raise _unknown("table of C functions")
    if ctypes.PYFUNCTYPE(ctypes.c_uint)(first[_GET_ABI_VERSION])() != _ABI_VERSION:
        raise _unknown("ABI version")
    if not _arrays_are_as_declared():
        raise _unknown("array structure")
    return words_at(address, SET_BASE_OBJECT + 1)


def _arrays_are_as_declared() -> bool:
    """Compare a known array's fields with what Python says of it. A pointer is followed only once the rest agree."""
    if np.ndarray.__basicsize__ < NumpyArray.nbytes:
        return False
    owner = np.zeros((3, 5, 7), np.float32)
    array = owner[1:]
    seen = NumpyArray(id(array))
    wanted = id(np.ndarray), address_in(array), array.ndim, id(owner), id(array.dtype), CONTIGUOUS | ALIGNED | WRITEABLE
    if (seen.type, seen.data, seen.rank, seen.base, seen.dtype, seen.flags) != wanted:
        return False
    return tuple(words_at(seen.dims, array.ndim)) == array.shape


def _unknown(part: str) -> UnsupportedError:
    return UnsupportedError(
        f"hlow does not know the {part} of NumPy {np.__version__}, which compiled code uses; NumPy 2.4 is known to work"
    )
