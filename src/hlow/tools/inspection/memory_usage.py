"""Peak memory, from the live range of each buffer in scratch."""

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
    lives, changes = _live_ranges(plan, steps), [0] * (len(steps) + 1)
    for live in lives:
        changes[live.first] += live.bytes
        changes[live.last + 1] -= live.bytes
    timeline = list(accumulate(changes[:-1]))
    peak = max(range(len(timeline)), key=timeline.__getitem__, default=0)
    at_peak = sorted((live for live in lives if live.first <= peak <= live.last), key=lambda live: -live.bytes)
    inputs, constants = (sum(x.nbytes for x in arrays) for arrays in (plan.inputs, plan.constants))
    outputs = sum(shape.nbytes for i, shape in enumerate(plan.outputs) if i not in plan.donations)
    total = inputs + outputs + constants + plan.scratch_bytes
    return MemoryUsage(total, inputs, outputs, constants, plan.scratch_bytes, timeline, peak, at_peak)


def _live_ranges(plan: Plan, steps: Sequence[PlanStep]) -> list[LiveBuffer]:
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
            if live.first < first or each in unset:  # it must last from the first iteration to the last
                live.first, live.last = min(live.first, first), max(live.last, last)
    return list(lives.values())
