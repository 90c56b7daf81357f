"""The state that the process is in while it compiles."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from hlow.errors import DeviceError
from hlow.system.forks import holding_off_forks


@contextmanager
def compiling() -> Iterator[None]:
    """Forks wait, and so does Python's cycle collector: one full collection can cost more than the compile."""
    with holding_off_forks():
        pauses_collector = gc.isenabled()  # if not, it is the user's or another thread's to start again
        try:
            if pauses_collector:
                gc.disable()
            yield
        except MemoryError:
            raise DeviceError("out of memory while compiling") from None
        finally:
            if pauses_collector:
                gc.enable()
