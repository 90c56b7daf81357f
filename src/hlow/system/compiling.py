"""The state that the process is in while it compiles."""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hlow.errors import DeviceError
from hlow.system import memory
from hlow.system.forks import holding_off_forks

_LONG = 0.25  # seconds, of a compile that is worth cleaning up after: that costs it and the next one a few milliseconds

_tables: list[dict[Any, Any]] = []


def table_for_compiles() -> dict[Any, Any]:
    """A module's memo table, which is emptied after each compile so that it keeps nothing of a program alive."""
    _tables.append({})
    return _tables[-1]


@contextmanager
def compiling() -> Iterator[None]:
    """Forks wait, and so does Python's cycle collector: one full collection can cost more than the compile."""
    with holding_off_forks():
        pauses_collector = gc.isenabled()  # if not, it is the user's or another thread's to start again
        start, modules = time.thread_time(), len(sys.modules)
        try:
            if pauses_collector:
                gc.disable()
            yield
            if time.thread_time() - start > _LONG:
                memory.release()
            elif len(sys.modules) > modules:
                _skip_young_collections()
        except MemoryError:
            raise DeviceError("out of memory while compiling") from None
        finally:
            try:
                for table in _tables:
                    table.clear()
            finally:  # that takes long enough for Ctrl-C to land in it
                if pauses_collector:
                    gc.enable()


def _skip_young_collections() -> None:
    """What imports have made will last, and is most of what is new. Move it to the oldest generation, unexamined."""
    if not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()
