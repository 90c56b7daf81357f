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
from hlow.passes.sharding.primitives import COLLECTIVE, DONE, NUMBER, START, Collective
from hlow.runtime.custom_calls.registry import register_custom_call


class Communicator(ABC):
    """One device's connection to the others. It does one collective at a time, in the order that they are begun."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._started: list[Future[Array]] = []
        self._background: ThreadPoolExecutor | None = None

    @staticmethod
    def reduces(op: Op, dtype: DType) -> bool:
        """Whether it can combine arrays with `op` itself, just as hlow would."""
        return False

    @abstractmethod
    def communicate(self, collective: Collective, group: Dims, operand: Array, result: Array) -> None:
        """Do a collective with the rest of a group, on flat arrays."""

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Serve the programs that this thread runs."""
        outer, _CURRENT.communicator = _CURRENT.communicator, self
        try:
            yield
        finally:
            _CURRENT.communicator = outer

    def holds_up_the_program(self) -> bool:
        """Whether this thread is the program's own, and not the one that does its asynchronous collectives."""
        return _CURRENT.communicator is self

    def run(self, collective: Collective, operand: Array, result: Array) -> Array:
        if self._started:
            self._started[-1].result()
        return self._complete(collective, operand, result)

    def start(self, collective: Collective, operand: Array) -> None:
        """Another thread does it, on arrays of its own: the program may be interrupted, and its memory freed."""
        self._background = self._background or ThreadPoolExecutor(1, "hlow-collectives")
        operand = operand.copy()
        is_in_place = collective.kind == "all-reduce"
        result = operand if is_in_place else np.empty(collective.result.dims, operand.dtype)
        self._started.append(self._background.submit(self._complete, collective, operand, result))

    def finish(self) -> Array:
        """The result of the latest collective that was started and is not finished."""
        return self._started.pop().result()

    def _complete(self, collective: Collective, operand: Array, result: Array) -> Array:
        group = collective.group_of.get(self.number, ())
        is_first = group[:1] == (self.number,)
        heads_a_chain = collective.kind == "permute" and is_first and self.number not in collective.rings
        is_unsent = not group or heads_a_chain
        filled = operand.size * len(group) if collective.kind == "all-gather" else result.size
        if group:
            self.communicate(collective, group, operand, result[:filled])
        if is_unsent:
            result[:] = 0
        elif filled < result.size:
            result[filled:] = 0
        return result


class _PerThread(threading.local):
    communicator: Communicator | None = None


_CURRENT = _PerThread()


def device_number() -> int:
    """Which of its program's devices this thread is running."""
    return _CURRENT.communicator.number if _CURRENT.communicator else 0


def current() -> Communicator:
    if _CURRENT.communicator is None:
        raise ExecutionError("only a program that is compiled for several devices can make this call")
    return _CURRENT.communicator


def _run(inputs: Sequence[Array], outputs: Sequence[Array], opaque: bytes) -> None:
    current().run(Collective.read(opaque), np.ascontiguousarray(inputs[0]), outputs[0])


def _start(inputs: Sequence[Array], outputs: Sequence[Array], opaque: bytes) -> None:
    current().start(Collective.read(opaque), inputs[0])


register_custom_call(COLLECTIVE, _run, convention="in-place")
register_custom_call(START, _start, convention="in-place")
register_custom_call(DONE, lambda _, outputs: np.copyto(outputs[0], current().finish()), convention="views")
register_custom_call(NUMBER, lambda _, outputs: outputs[0].fill(current().number), convention="views")
