"""Cooperative cancellation of a program on another thread, where Ctrl-C cannot reach it: its loops poll a flag."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hlow.errors import ExecutionError

# Machine code reads this flag, and calls `check` only while it is set.
IS_ANY_ASKED = ctypes.c_int32(0)

_asked: set[int] = set()
_lock = threading.Lock()


class Stopper:
    """Stops the threads that run programs under it."""

    def __init__(self) -> None:
        self._threads: set[int] = set()
        self._has_stopped = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        me = threading.get_ident()
        with _lock:
            self._threads.add(me)
            self._publish()
        try:
            yield
        finally:
            with _lock:
                self._threads.remove(me)
                _asked.discard(me)
                self._publish()

    def stop(self) -> None:
        with _lock:
            self._has_stopped = True
            self._publish()

    def _publish(self) -> None:
        if self._has_stopped:
            _asked.update(self._threads)
        IS_ANY_ASKED.value = bool(_asked)


def check() -> None:
    if _asked and threading.get_ident() in _asked:
        raise ExecutionError("the program was stopped")


def _after_fork() -> None:
    global _lock
    _lock, IS_ANY_ASKED.value = threading.Lock(), 0
    _asked.clear()


os.register_at_fork(after_in_child=_after_fork)
