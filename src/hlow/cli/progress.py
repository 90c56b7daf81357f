"""A line on the terminal that says what a long compile is doing."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from hlow.system.progress import WATCHER

_PATIENCE = 0.5  # seconds before anything is shown
_TICK = 0.1


@contextmanager
def progress_shown() -> Iterator[None]:
    token = WATCHER.set(_Display(sys.stderr).stage if sys.stderr and sys.stderr.isatty() else WATCHER.get())
    try:
        yield
    finally:
        WATCHER.reset(token)


class _Display:
    def __init__(self, stream: TextIO) -> None:
        self.stream, self.spent = stream, 0.0

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """The line is wiped when the stage ends, so it never mixes with other output."""
        start, done = time.monotonic() - self.spent, threading.Event()
        ticker = threading.Thread(target=self._tick, args=(name, start, done), daemon=True)
        ticker.start()
        try:
            yield
        finally:
            done.set()
            ticker.join()
            self.spent = time.monotonic() - start

    def _tick(self, name: str, start: float, done: threading.Event) -> None:
        line = ""
        while not done.wait(_TICK if line else max(0, start + _PATIENCE - time.monotonic())):
            line = f"compiling: {name}, {time.monotonic() - start:.1f} s"
            print(f"\r{line}", end="", file=self.stream, flush=True)
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=self.stream, flush=True)
