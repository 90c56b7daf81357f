"""Work on another thread, for compiling: LLVM and jaxlib both let go of the GIL."""

from __future__ import annotations

import _thread
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def in_background(work: Callable[[], T], *, goes_first: bool = False) -> Iterator[Future[T]]:
    """Do `work` while the block runs, and wait for it. Its error is raised, unless the block has one of its own.

    The work needs the GIL to begin. Unless the block soon lets go of it, that takes `goes_first`.
    """
    outcome: Future[T] = Future()
    unstarted = _thread.allocate_lock()  # an `Event` can be left locked by Ctrl-C
    unstarted.acquire()

    def run() -> None:
        unstarted.release()
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    try:
        try:
            _thread.start_new_thread(run, ())
        except RuntimeError:  # no thread can be started, as when Python is exiting
            run()
        if goes_first:
            unstarted.acquire()
        yield outcome
        outcome.result()
    except BaseException:
        # Even after Ctrl-C: the caller may go on to free what the work is using, or to exit under it.
        if not outcome.cancel():
            outcome.exception()
        raise
