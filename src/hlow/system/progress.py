"""What the compiler is busy with, for anything that wants to show it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

Watcher = Callable[[str], AbstractContextManager[object]]

WATCHER: ContextVar[Watcher] = ContextVar("watcher", default=nullcontext)


def stage(name: str) -> AbstractContextManager[object]:
    return WATCHER.get()(name)
