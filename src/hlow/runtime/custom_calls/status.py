"""`XlaCustomCallStatus`, through which a C function reports failure, and the two symbols that set it."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Mapping
from functools import cache

_POINTER = ctypes.c_void_p


class CustomCallStatus(ctypes.Structure):
    """Laid out as XLA's own, libstdc++'s `optional<string>`, so that a library may bring XLA's setters with it."""

    text: int | None
    failed: bool
    _fields_ = (
        ("text", _POINTER),
        ("length", ctypes.c_size_t),
        ("short_text", ctypes.c_char * 16),
        ("failed", ctypes.c_bool),
    )

    def take_failure(self) -> str | None:
        """The message, if the status holds one. That leaves it a success."""
        if not self.failed:
            return None
        message = ctypes.string_at(self.text, self.length) if self.text else b""
        if self.text != ctypes.addressof(self) + CustomCallStatus.short_text.offset:
            _libc().free(_POINTER(self.text))
        self.text, self.failed = None, False
        return message.decode(errors="replace")


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.strndup.restype = _POINTER
    return libc


def set_failure(address: int, text: int | None, length: int) -> None:
    _set_success(address)
    status = CustomCallStatus.from_address(address)
    status.text = _libc().strndup(_POINTER(text), ctypes.c_size_t(length)) if text else None
    status.length, status.failed = len(ctypes.string_at(status.text)) if status.text else 0, True
    struct.pack_into(
        "N", status, CustomCallStatus.short_text.offset, status.length
    )  # where a long string keeps its capacity


def _set_success(address: int) -> None:
    CustomCallStatus.from_address(address).take_failure()


_SETTERS = {
    "XlaCustomCallStatusSetFailure": ctypes.CFUNCTYPE(None, _POINTER, _POINTER, ctypes.c_size_t)(set_failure),
    "XlaCustomCallStatusSetSuccess": ctypes.CFUNCTYPE(None, _POINTER)(_set_success),
}


@cache
def export_setters() -> None:
    """Define the setters for the libraries that this process loads from now on. Only Linux can."""
    if sys.platform == "linux":
        addresses = {name: ctypes.cast(setter, _POINTER).value or 0 for name, setter in _SETTERS.items()}
        file = os.memfd_create("hlow-status")  # never closed: the loader would take the next of its name for it
        os.write(file, _library_of(addresses))
        ctypes.CDLL(f"/proc/self/fd/{file}", ctypes.RTLD_GLOBAL)


def _library_of(addresses: Mapping[str, int]) -> bytes:
    """A 64-bit ELF shared library that has no code, only symbols at absolute addresses."""
    global_function, absolute, count = 0x12, 0xFFF1, len(addresses) + 1
    names, symbols = b"\0", bytes(24)
    for name, address in addresses.items():
        symbols += struct.pack("=IBBHQQ", len(names), global_function, 0, absolute, address, 0)
        names += name.encode() + b"\0"
    hashes = struct.pack(f"={count + 3}I", 1, count, count - 1, 0, *range(count - 1))  # one bucket, chained downward

    segments_at, dynamic_at = 64, 64 + 3 * 56
    symbols_at = dynamic_at + 6 * 16
    hashes_at = symbols_at + len(symbols)
    names_at = hashes_at + len(hashes)
    tags = {"HASH": (4, hashes_at), "STRTAB": (5, names_at), "SYMTAB": (6, symbols_at), "STRSZ": (10, len(names))}
    dynamic = b"".join(struct.pack("=qQ", *entry) for entry in (*tags.values(), (11, 24), (0, 0)))
    spans = {
        "LOAD": (1, 0, names_at + len(names)),
        "DYNAMIC": (2, dynamic_at, len(dynamic)),
        "STACK": (0x6474E551, 0, 0),
    }
    page, read_write = os.sysconf("SC_PAGE_SIZE"), 6
    segments = [struct.pack("=2I6Q", kind, read_write, at, at, at, n, n, page) for kind, at, n in spans.values()]

    with open("/proc/self/exe", "rb") as interpreter:
        identity, _, machine, flags = struct.unpack("=16sHH28xI", interpreter.read(52))
    header = struct.pack("=16sHHI3QI6H", identity, 3, machine, 1, 0, segments_at, 0, flags, 64, 56, 3, 0, 0, 0)
    return b"".join([header, *segments, dynamic, symbols, hashes, names])
