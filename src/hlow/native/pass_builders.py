"""LLVM's pass builder, without the 1.5 kB that llvmlite loses for each.

llvmlite gives a builder a table of callbacks that it never frees. Nor can a builder be used twice, since a run leaves
pointers to its own stack in that table. So the table is freed here, in the one build of llvmlite whose layout is known.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_VERSION = "0.50.0"
_BUILDER_BYTES = range(0x890, 0x890 + 32)  # with what malloc may add; another C++ library gives another size
_TABLE_OFFSET = 96


@contextmanager
def pass_builder(machine: Any) -> Iterator[Any]:
    """A builder for one run of a pass manager."""
    import llvmlite.binding as llvm

    builder = llvm.PassBuilder(machine, llvm.create_pipeline_tuning_options(speed_level=0))
    table = _table_of(builder)
    yield builder
    close_once(builder)
    if table:
        _libc().free(ctypes.c_void_p(table))


def close_once(wrapper: Any) -> None:
    """llvmlite's own `close` frees first and forgets second, so after Ctrl-C its finaliser may free again."""
    wrapper._owned = True
    wrapper._dispose()
    wrapper.detach()


def _table_of(builder: Any) -> int | None:
    import llvmlite

    address = ctypes.cast(builder, ctypes.c_void_p)
    is_known = (llvmlite.__version__, sys.platform) == (_VERSION, "linux")
    if not is_known or _libc().malloc_usable_size(address) not in _BUILDER_BYTES:
        return None
    table = _word_at((address.value or 0) + _TABLE_OFFSET)
    return table if _word_at(table) == table + 16 else None  # it starts with a vector whose elements follow its header


def _word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
