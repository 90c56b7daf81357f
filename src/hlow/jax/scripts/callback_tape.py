"""Record and replay of a program's callbacks, so that it can run again without its side effects."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from hlow.errors import ExecutionError
from hlow.ir.trees import Array

Callback = Callable[..., Sequence[Any]]


class CallbackTape:
    """While it is `spliced` in, it records one call and then answers for the callbacks. Other threads pass it by."""

    def __init__(self, callbacks: list[Callback]) -> None:
        self._callbacks, self._thread = callbacks, threading.get_ident()
        self._answers: list[list[Sequence[Any]]] = [[] for _ in callbacks]
        self._operands: list[list[Array]] = [[] for _ in callbacks]
        self._unplayed: list[deque[Sequence[Any]]] | None = None
        self.players: list[Callback] = [partial(self._play, index) for index in range(len(callbacks))]

    @contextmanager
    def spliced(self) -> Iterator[None]:
        originals = self._callbacks.copy()
        self._callbacks[:] = [partial(self._call, index, callback) for index, callback in enumerate(originals)]
        try:
            yield
        finally:
            self._callbacks[:] = originals

    @property
    def was_used(self) -> bool:
        return any(self._answers)

    @property
    def operands(self) -> list[Array]:
        """What the callbacks were given in the latest run, which is as much its outcome as its results are."""
        return [x for operands in self._operands for x in operands]

    def rewind(self) -> None:
        self._unplayed = list(map(deque, self._answers))
        self._operands = [[] for _ in self._answers]

    def _call(self, index: int, callback: Callback, *operands: Any) -> Sequence[Any]:
        if threading.get_ident() != self._thread:
            return callback(*operands)
        if self._unplayed is not None:
            return self._play(index, *operands)
        self._note(index, operands)
        answer = callback(*operands)
        self._answers[index].append(tuple(None if x is None else np.array(x) for x in answer))  # None is a token
        return answer

    def _play(self, index: int, *operands: Any) -> Sequence[Any]:
        if not (self._unplayed and self._unplayed[index]):
            raise ExecutionError("a callback is called more often than it was on hlow")
        self._note(index, operands)
        return self._unplayed[index].popleft()

    def _note(self, index: int, operands: Sequence[Any]) -> None:
        self._operands[index] += [np.array(x) for x in operands if x is not None]
