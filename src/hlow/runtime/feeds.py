"""Infeed and outfeed: the queues between a running program and its caller."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from typing import Any

import numpy as np

from hlow.errors import ArgumentError, ExecutionError
from hlow.ir.trees import map_leaves
from hlow.system import cancellation

DEFAULT_TIMEOUT = 60.0
_LONGEST_WAIT = 0.2  # seconds, before looking whether the program is to stop


class Feed:
    """A queue of values, each an array or a nested tuple of arrays. Any thread may use it.

    `timeout` is how many seconds `get` waits by default; None waits until a value comes or the queue is closed.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.timeout: float | None = DEFAULT_TIMEOUT
        self._values: deque[Any] = deque()
        self._is_closed = False
        self._changed = threading.Condition()

    def __len__(self) -> int:
        return len(self._values)

    def put(self, value: Any) -> None:
        """Add a copy of `value`."""
        try:
            value = map_leaves(np.array, value)
        except ValueError as error:
            raise ArgumentError(f"the {self.name} queue takes an array or a tuple of arrays: {error}") from None
        with self._changed:
            if self._is_closed:
                raise ExecutionError(f"the {self.name} queue is closed")
            self._values.append(value)
            self._changed.notify()

    def get(self, timeout: float | None = None) -> Any:
        """Take the oldest value, waiting for one if need be."""
        timeout = self.timeout if timeout is None else timeout
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with self._changed:
            while not self._values and not self._is_closed:
                cancellation.check()
                if not (left := deadline - time.monotonic()) > 0:
                    raise ExecutionError(f"the {self.name} queue was still empty after {timeout:g} s")
                self._changed.wait(min(left, _LONGEST_WAIT))
            if not self._values:
                raise ExecutionError(f"the {self.name} queue is closed and empty")
            return self._values.popleft()

    def close(self) -> None:
        """Take no more values. Those in the queue can still be got; whoever waits for another gets an error."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
