"""The memory that a plan needs, step by step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from hlow.buffers.thunks import For, Plan, Slice, Space, While, slices_of, walk
from hlow.tools.inspection.steps import Leaf, PlanStep, leaves_of, written_by


@dataclass
class LiveBuffer:
    bytes: int
    shape: str
    first: int  # steps
    last: int


@dataclass
class MemoryUsage:
    """In bytes. `scratch` is the arena: the most that is live, and any gaps between."""

    total: int
    inputs: int
    outputs: int
    constants: int
    scratch: int
    timeline: list[int]  # the scratch that is live at each step
    peak_step: int
    live_at_peak: list[LiveBuffer]


def memory_of(plan: Plan, steps: Sequence[PlanStep]) -> MemoryUsage:
    lives, changes = _lives(plan, steps), [0] * (len(steps) + 1)
    for live in lives:
        changes[live.first] += live.bytes
        changes[live.last + 1] -= live.bytes
    timeline = list(accumulate(changes[:-1]))
    peak = max(range(len(timeline)), key=timeline.__getitem__, default=0)
    at_peak = sorted((live for live in lives if live.first <= peak <= live.last), key=lambda live: -live.bytes)
    outputs = [shape for i, shape in enumerate(plan.outputs) if i not in plan.donations]
    sizes = [sum(x.nbytes for x in arrays) for arrays in (plan.inputs, outputs, plan.constants)]
    return MemoryUsage(
        sum(sizes) + plan.scratch_bytes, sizes[0], sizes[1], sizes[2], plan.scratch_bytes, timeline, peak, at_peak
    )


def _lives(plan: Plan, steps: Sequence[PlanStep]) -> list[LiveBuffer]:
    numbers = {thunk: i for i, thunk in enumerate(leaves_of(plan))}
    lives: dict[Slice, LiveBuffer] = {}
    for thunk, i in numbers.items():
        shapes = dict(zip(written_by(thunk), steps[i].outputs))
        for each in slices_of(thunk):
            if each.space is Space.SCRATCH and each.nbytes:
                lives.setdefault(each, LiveBuffer(each.nbytes, shapes.get(each, "workspace"), i, i)).last = i
    for loop in walk(plan.thunks):
        inside = [thunk for thunk in walk([loop]) if isinstance(thunk, Leaf)] if isinstance(loop, For | While) else []
        unset = loop.unset if isinstance(loop, For) else []
        for each in {each for thunk in inside for each in slices_of(thunk) if each in lives}:
            live, first, last = lives[each], numbers[inside[0]], numbers[inside[-1]]
            if live.first < first or each in unset:  # it must last from the first trip to the final one
                live.first, live.last = min(live.first, first), max(live.last, last)
    return list(lives.values())
