"""The primitive collectives that a communicator offers, as custom calls that any back end can make."""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from dataclasses import astuple
from functools import lru_cache
from typing import Any

from hlow.ir import Dims, Node, Op, Shape, TupleShape, build, make
from hlow.ir.cached import cached
from hlow.ir.dtypes import BY_TEXT, U32
from hlow.ir.host_calls import request_for
from hlow.ir.records import dataclass
from hlow.passes.sharding.replica_groups import Groups

# Custom call targets.
COLLECTIVE = "hlow.collective"
START, DONE = "hlow.start", "hlow.done"  # the halves of an asynchronous one
NUMBER = "hlow.device_number"


@dataclass(frozen=True)
class Collective:
    """Each member of a group gives `size` elements, and gets what `kind` says. A device in no group gets zeros.

    - "all-gather": every member's, in the group's order.
    - "all-to-all": its own piece of every member's.
    - "broadcast": the first member's.
    - "permute": the previous member's. The first gets the last's if the group is in `rings`, else zeros.
    - "all-reduce": all of them combined by `reducer`, if the communicator `reduces` so.
    - "reduce-scatter": its own piece of that. Only in one process.

    In one process an array may be several `rows`, each of which is gathered or split by itself.
    """

    program: str  # a digest, so that ranks which call different programs notice
    kind: str
    groups: Groups
    dtype: str
    size: int
    rings: Dims = ()  # the first members of those groups
    reducer: str = ""  # the name of a binary op
    rows: int = 1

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
        count = max(map(len, self.groups), default=1)
        size = {"all-gather": self.size * count, "reduce-scatter": self.size // count}.get(self.kind, self.size)
        return Shape(BY_TEXT[self.dtype], [size])

    def leaves_zeros(self, devices: int) -> bool:
        """Whether any part of any device's result is not sent to it."""
        if self.kind == "permute" and len(self.rings) < len(self.groups):
            return True
        is_uneven = len(set(map(len, self.groups))) > 1
        return len(self.group_of) < devices or (self.kind == "all-gather" and is_uneven)

    @staticmethod
    @lru_cache(maxsize=4096)
    def read(text: bytes | str) -> Collective:
        program, kind, groups, dtype, size, rings, reducer, rows = json.loads(text)
        return Collective(program, kind, tuple(map(tuple, groups)), dtype, size, tuple(rings), reducer, rows)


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


def collective_in(node: Node) -> Collective | None:
    if target_of(node) != COLLECTIVE:
        return None
    return Collective.read(node.attrs["request"].root.attrs["backend_config"])
