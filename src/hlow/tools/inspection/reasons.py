"""Why one kernel stores a value for another, rather than being fused with it, as the fuser recorded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hlow.buffers.thunks import Launch, Plan, Slice, Thunk, sequences_in, walk
from hlow.tools.inspection.steps import Leaf, leaves_of, written_by


class Unfused(NamedTuple):
    producer: int
    consumer: int
    shape: str
    reason: str


def unfused_in(plan: Plan) -> list[Unfused]:
    """Each value that passes from one kernel to another of the same loop or branch."""
    numbers: dict[Thunk, int] = {thunk: i for i, thunk in enumerate(leaves_of(plan))}
    sequences = [plan.thunks, *(each for thunk in walk(plan.thunks) for each in sequences_in(thunk))]
    return sorted({each for sequence in sequences for each in _unfused_in(sequence, numbers)})


def _unfused_in(sequence: list[Thunk], numbers: dict[Thunk, int]) -> Iterator[Unfused]:
    makers: dict[Slice, Launch] = {}
    for thunk in sequence:
        if isinstance(thunk, Launch):
            for each, parameter in zip(thunk.inputs, thunk.node.attrs["calls"].parameters):
                if maker := makers.get(each):
                    shape = maker.node.attrs["calls"].results[maker.outputs.index(each)].shape
                    yield Unfused(numbers[maker], numbers[thunk], str(shape), parameter.origin.why_not_fused)
            makers |= dict.fromkeys(thunk.outputs, thunk)
        else:
            for each in (each for x in walk([thunk]) if isinstance(x, Leaf) for each in written_by(x)):
                makers.pop(each, None)
