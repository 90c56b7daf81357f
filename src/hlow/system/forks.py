"""Fork safety: a fork waits for other threads to finish compiling.

Only the thread that forks lives on in the child. A lock that another held, in LLVM, in an import or in hlow, would
stay held for ever.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

_PATIENCE = 30  # seconds: the compile may itself be waiting for something that the forking thread holds

_changed = threading.Condition()
_busy: set[int] = set()  # the threads that a fork waits for
_forking: dict[int, ExitStack] = {}  # those that are about to fork, and the locks that each has taken
_locks: list[AbstractContextManager[object]] = []


@contextmanager
def holding_off_forks() -> Iterator[None]:
    me = threading.get_ident()
    if me in _busy:
        yield
        return
    try:
        with _changed:
            _changed.wait_for(lambda: not _forking or me in _forking)  # or threads that take turns could starve a fork
            _busy.add(me)
        yield
    finally:
        with _changed:
            _busy.discard(me)
            _changed.notify_all()


def hold_while_forking(lock: AbstractContextManager[object]) -> None:
    """Have each fork take a lock, once the compiles that may need it are over."""
    _locks.append(lock)


def _before_fork() -> None:
    me = threading.get_ident()
    with _changed:
        held = _forking[me] = ExitStack()
        _changed.wait_for(lambda: _busy <= _forking.keys(), _PATIENCE)
    for lock in _locks:
        held.enter_context(lock)


def _in_parent() -> None:
    with _changed:
        _forking.pop(threading.get_ident()).close()
        _changed.notify_all()


def _in_child() -> None:
    global _changed
    me, _changed = threading.get_ident(), threading.Condition()
    _forking[me].close()
    _forking.clear()
    _busy.intersection_update([me])


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
