"""What a back end's pipeline ends with, as the tools see it."""

from __future__ import annotations

from typing import Protocol

from hlow.buffers.thunks import Plan, Thunk
from hlow.ir import Computation
from hlow.ir.records import NamedTuple
from hlow.llvm.target import Target


class Emitted(NamedTuple):
    """What runs a thunk."""

    emitter: str
    symbols: list[str]


class Code(Protocol):
    fused: Computation  # what the last pass left
    plan: Plan

    @property
    def target(self) -> Target: ...

    @property
    def text(self) -> str:
        """LLVM IR."""

    def emitted(self) -> dict[Thunk, Emitted]:
        """For each thunk that is generated code."""
