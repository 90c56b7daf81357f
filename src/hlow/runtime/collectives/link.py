"""One device's communicator, and the custom calls through which a program reaches it. In XLA: Communicator."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from hlow.errors import ExecutionError
from hlow.ir import Dims, DType, Op
from hlow.ir.trees import Array
from hlow.passes.sharding.primitives import DONE, NUMBER, START, TRANSFER, Transfer
from hlow.runtime.custom_calls.registry import register_custom_call


class Link(ABC):
    """One device's connection to the others. It does one transfer at a time, in the order that they are begun."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._started: list[Future[Array]] = []
        self._helper: ThreadPoolExecutor | None = None

    @staticmethod
    def reduces(op: Op, dtype: DType) -> bool:
        """Whether it can combine arrays with `op` itself, just as hlow would."""
        return False

    @abstractmethod
    def move(self, transfer: Transfer, group: Dims, given: Array, result: Array) -> None:
        """Do a transfer with the rest of a group, on flat arrays."""

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Serve the programs that this thread runs."""
        outer, _CURRENT.link = _CURRENT.link, self
        try:
            yield
        finally:
            _CURRENT.link = outer

    def holds_up_the_program(self) -> bool:
        """Whether this thread is the program's own, and not the helper that works beside it."""
        return _CURRENT.link is self

    def transfer(self, transfer: Transfer, given: Array, result: Array) -> Array:
        if self._started:
            self._started[-1].result()
        return self._complete(transfer, given, result)

    def start(self, transfer: Transfer, given: Array) -> None:
        """Another thread does it, on arrays of its own: the program may be interrupted, and its memory freed."""
        self._helper = self._helper or ThreadPoolExecutor(1, "hlow-transfers")
        given = given.copy()
        is_in_place = transfer.kind not in ("gather", "exchange", "broadcast", "shift")
        result = given if is_in_place else np.empty(transfer.result.dims, given.dtype)
        self._started.append(self._helper.submit(self._complete, transfer, given, result))

    def finish(self) -> Array:
        """The result of the latest transfer that was started and is not finished."""
        return self._started.pop().result()

    def _complete(self, transfer: Transfer, given: Array, result: Array) -> Array:
        group = transfer.group_of.get(self.number, ())
        heads_a_chain = transfer.kind == "shift" and group[:1] == (self.number,) and self.number not in transfer.rings
        is_unsent = not group or heads_a_chain
        filled = given.size * (len(group) if transfer.kind == "gather" else 1)
        if group:
            self.move(transfer, group, given, result[:filled])
        if is_unsent or filled < result.size:
            result[0 if is_unsent else filled :] = 0
        return result


class _Current(threading.local):
    link: Link | None = None


_CURRENT = _Current()


def _link() -> Link:
    if _CURRENT.link is None:
        raise ExecutionError("only a program that is compiled for several devices can make this call")
    return _CURRENT.link


def _transfer(inputs: Sequence[Array], outputs: Sequence[Array], opaque: bytes) -> None:
    _link().transfer(Transfer.read(opaque), np.ascontiguousarray(inputs[0]), outputs[0])


register_custom_call(TRANSFER, _transfer, convention="views")
register_custom_call(START, lambda given, _, opaque: _link().start(Transfer.read(opaque), *given), convention="views")
register_custom_call(DONE, lambda _, outputs: np.copyto(outputs[0], _link().finish()), convention="views")
register_custom_call(NUMBER, lambda _, outputs: outputs[0].fill(_link().number), convention="views")
