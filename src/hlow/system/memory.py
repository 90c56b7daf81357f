"""Giving back what compiling leaves resident: the heap's free pages, and those of a library that only compiles use."""

from __future__ import annotations

import ctypes
import mmap
import struct
import sys

_HEADER = struct.Struct("=32xQ14xHH")  # of a 64-bit ELF file: where its segments are listed, each one's size, how many
_SEGMENT = struct.Struct("=II8xQ8xQ")  # type, flags, address, size in the file
_LOAD, _WRITABLE = 1, 2

_ranges: set[tuple[int, int]] = set()  # starts and sizes


class _Place(ctypes.Structure):
    """C's `Dl_info`."""

    _fields_ = [(name, ctypes.c_void_p) for name in ("path", "base", "symbol", "address")]


def page_out_when_idle(function: int) -> None:
    """Have `release` unmap the code and constants of the shared library that this address is in."""
    place = _Place()
    if sys.platform != "linux" or not ctypes.CDLL(None).dladdr(ctypes.c_void_p(function), ctypes.byref(place)):
        return
    table, stride, count = _HEADER.unpack(ctypes.string_at(place.base, _HEADER.size))
    for i in range(count):
        kind, flags, address, size = _SEGMENT.unpack(ctypes.string_at(place.base + table + i * stride, _SEGMENT.size))
        # Only whole pages that the loader has not written to, since the next use reads them from the file again.
        start, end = -(-address & -mmap.PAGESIZE), (address + size) & -mmap.PAGESIZE
        if kind == _LOAD and not flags & _WRITABLE and start < end:
            _ranges.add((place.base + start, end - start))


def release() -> None:
    """Any thread may be using the libraries meanwhile. Their pages stay in the system's page cache."""
    libc = ctypes.CDLL(None)
    for start, size in list(_ranges):
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
    if hasattr(libc, "malloc_trim"):  # glibc's
        libc.malloc_trim(ctypes.c_size_t(0))
