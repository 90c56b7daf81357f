"""The few ways in which bytes move between devices, as custom calls that any back end can make."""

from __future__ import annotations

import json
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from hlow.errors import ExecutionError
from hlow.host import register_custom_call, request_for
from hlow.host.trees import Array
from hlow.ir import Dims, DType, Node, Op, Shape, TupleShape, build, make
from hlow.ir.cached import cached
from hlow.ir.dtypes import BY_TEXT, U32
from hlow.replicas.groups import Groups

TRANSFER, START, DONE, NUMBER = (f"hlow.{name}" for name in ("transfer", "start", "done", "device_number"))


@dataclass(frozen=True)
class Transfer:
    """Each member of a group gives `size` elements, and gets what `kind` says. A device in no group gets zeros.

    - "gather": every member's, in the group's order.
    - "exchange": its own piece of every member's.
    - "broadcast": the first member's.
    - "shift": those of the member before it. The first gets the last's if the group is among `rings`, else zeros.
    - the name of a binary op: all of them combined, if the link `reduces` so.
    """

    program: str  # a digest, so that ranks which call different programs notice
    kind: str
    groups: Groups
    dtype: str
    size: int
    rings: Dims = ()  # the first members of those groups

    @cached
    def text(self) -> str:
        return json.dumps(astuple(self))

    @cached
    def tag(self) -> int:
        return zlib.crc32(self.text.encode())

    @cached
    def group_of(self) -> dict[int, Dims]:
        return {device: group for group in self.groups for device in group}

    @property
    def result(self) -> Shape:
        return Shape(BY_TEXT[self.dtype], [self.size * (max(map(len, self.groups)) if self.kind == "gather" else 1)])

    def leaves_zeros(self, devices: int) -> bool:
        """Whether any part of any device's result is not sent to it."""
        if self.kind == "shift" and len(self.rings) < len(self.groups):
            return True
        return len(self.group_of) < devices or (self.kind == "gather" and len(set(map(len, self.groups))) > 1)

    @staticmethod
    @lru_cache(maxsize=4096)
    def read(text: bytes | str) -> Transfer:
        program, kind, groups, dtype, size, rings = json.loads(text)
        return Transfer(program, kind, tuple(map(tuple, groups)), dtype, size, tuple(rings))


def call(
    target: str, operands: Sequence[Node], results: Sequence[Shape], like: Node, config: str = "", **attrs: Any
) -> Node:
    """A host call of one of the targets here, which errors place at `like`."""
    shape, origin = TupleShape(tuple(results)), like.origin
    attrs |= {"custom_call_target": target, "custom_call_has_side_effect": target != NUMBER, "backend_config": config}
    request = request_for(make(Op.CUSTOM_CALL, *operands, shape=shape, origin=origin, **attrs))
    return make(Op.HOST_CALL, *operands, shape=shape, origin=origin, request=request)


def device_number(like: Node) -> Node:
    return build.element(call(NUMBER, [], [Shape(U32)], like), 0)


def target_of(node: Node) -> str | None:
    return node.attrs["request"].root.attrs.get("custom_call_target") if node.op is Op.HOST_CALL else None


def transfer_in(node: Node) -> Transfer | None:
    return Transfer.read(node.attrs["request"].root.attrs["backend_config"]) if target_of(node) == TRANSFER else None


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
