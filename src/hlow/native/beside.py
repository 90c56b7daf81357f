"""Work on another thread, for compiling: LLVM and jaxlib both let go of the GIL."""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def beside(work: Callable[[], T], *, goes_first: bool = False) -> Iterator[Future[T]]:
    """Do `work` while the block runs, and wait for it. Its error is raised, unless the block has one of its own.

    The work needs the GIL to begin. Unless the block soon lets go of it, that takes `goes_first`.
    """
    outcome: Future[T] = Future()
    started = threading.Event()

    def run() -> None:
        started.set()
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        _thread.start_new_thread(run, ())
        if goes_first:
            started.wait()
    except RuntimeError:  # no thread can be started, as when Python is exiting
        run()
    try:
        yield outcome
    finally:
        outcome.exception()
    outcome.result()
