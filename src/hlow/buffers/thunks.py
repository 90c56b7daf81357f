"""A plan: where every array lives, and the thunks that fill them. Each back end runs it in its own way.

In XLA a Slice is a BufferAllocation::Slice. The thunks are KernelThunk, CustomCallThunk, CopyThunk,
Memset32BitValueThunk, WhileThunk and ConditionalThunk.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import field
from enum import Enum, auto
from typing import Any

import numpy as np

from hlow.ir import DType, Node, Origin, Shape
from hlow.ir.records import NamedTuple, dataclass


class Space(Enum):
    INPUT = auto()
    OUTPUT = auto()
    CONSTANT = auto()
    SCRATCH = auto()


@dataclass(eq=False)
class Slice:
    """Memory that holds one array at a time: input, output or constant `number`, or scratch from byte `offset`."""

    nbytes: int
    space: Space = Space.SCRATCH
    number: int = 0
    offset: int = 0

    def __repr__(self) -> str:
        if self.space is Space.SCRATCH:
            return f"scratch[{self.offset}:{self.offset + self.nbytes}]"
        return f"{self.space.name.lower()}{self.number}"


@dataclass(eq=False)
class Launch:
    """Run a fusion. An output that is the very same slice as an input overwrites it in place."""

    node: Node
    inputs: list[Slice]
    outputs: list[Slice]
    workspace: Slice  # the scratch that the back end asked for


@dataclass(eq=False)
class Call:
    """An instruction that is not a kernel: a host call, a collective, or the random state."""

    node: Node
    inputs: list[Slice]
    outputs: list[Slice]


@dataclass(eq=False)
class Copy:
    source: Slice
    destination: Slice
    reason: str


@dataclass(eq=False)
class Fill:
    """Set every 32-bit word to `pattern`. If that is 0, the slice may have any length."""

    destination: Slice
    pattern: int


@dataclass(eq=False)
class While:
    condition: list[Thunk]
    predicate: Slice  # a pred, read after each run of `condition`
    body: list[Thunk]
    origin: Origin | None = None


class Counter(NamedTuple):
    """An induction variable: the integer in this slice starts as `first`, and each trip adds `stride`."""

    slice: Slice
    dtype: DType
    first: int
    stride: int


class IndependentTrips(NamedTuple):
    """A loop's trips may run at once, if each has its own counters, and its own scratch but for the `shared` slices.

    Host calls must still come in order. If there are any, they are all in branches, and a trip may be run again.
    """

    counters: list[Counter]
    shared: frozenset[Slice]


@dataclass(eq=False)
class For:
    count: int
    body: list[Thunk]
    unset: list[Slice] = field(default_factory=list)  # state with no initial value, since the trips write all of it
    origin: Origin | None = None
    independent: IndependentTrips | None = None


@dataclass(eq=False)
class Switch:
    choice: Slice  # an s32; out of range, it picks the last branch
    branches: list[list[Thunk]]


Thunk = Launch | Call | Copy | Fill | While | For | Switch


@dataclass(eq=False)
class Plan:
    thunks: list[Thunk]
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    constants: list[np.ndarray[Any, Any]]
    scratch_bytes: int
    # For an output that lives in a donated input's memory, that input. The caller passes the address as both.
    donations: dict[int, int] = field(default_factory=dict)


def sequences_in(thunk: Thunk) -> list[list[Thunk]]:
    match thunk:
        case While(condition, _, body):
            return [condition, body]
        case For(_, body):
            return [body]
        case Switch(_, branches):
            return branches
    return []


def walk(thunks: Iterable[Thunk]) -> Iterator[Thunk]:
    """Every thunk, those inside loops and branches too."""
    for thunk in thunks:
        yield thunk
        for sequence in sequences_in(thunk):
            yield from walk(sequence)


def slices_of(thunk: Thunk) -> list[Slice]:
    """The memory that a thunk itself touches, leaving out the thunks inside it."""
    match thunk:
        case Launch(_, inputs, outputs, workspace):
            return [*inputs, *outputs, workspace]
        case Call(_, inputs, outputs):
            return [*inputs, *outputs]
        case Copy(source, destination):
            return [source, destination]
        case For(_, _, unset):
            return unset
        case Fill(only) | While(_, only) | Switch(only):
            return [only]
    return []


def written_by(thunk: Thunk) -> list[Slice]:
    if isinstance(thunk, Launch | Call):
        return thunk.outputs
    return [thunk.destination] if isinstance(thunk, Copy | Fill) else []
