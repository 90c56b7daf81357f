"""The memory scheduler: an order of steps for low peak memory, in which updates in place need no copy.

It is a list scheduler. In XLA: ListMemoryScheduler.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from itertools import pairwise

from hlow.analysis.aliasing import AliasAnalysis
from hlow.analysis.arrays import HloValue, steps_of, stored_value, value_of
from hlow.ir import Computation, Node, Op


def schedule(computation: Computation, replaces: dict[HloValue, HloValue], aliasing: AliasAnalysis) -> list[Node]:
    """Depth first, except that a step that frees memory goes early, and one that overwrites a value goes late.

    `replaces` maps a result to the parameter whose memory it should end up in, as a loop's state does. Barriers have
    done their work once the order is known, so they are left out of it.
    """
    steps = steps_of(computation)
    if len(steps) > 1:
        steps = _Scheduler(computation, steps, replaces, aliasing).run()
    return [step for step in steps if step.op is not Op.OPT_BARRIER]


class _Scheduler:
    def __init__(
        self, computation: Computation, steps: list[Node], replaces: dict[HloValue, HloValue], aliasing: AliasAnalysis
    ) -> None:
        self.steps, self.place = steps, {step: i for i, step in enumerate(steps)}
        self.kept = set(map(stored_value, computation.results))
        self.followers: dict[Node, list[Node]] = {step: [] for step in steps}
        self.awaited = dict.fromkeys(steps, 0)  # how many of the steps that it follows have yet to run
        self.reads: dict[Node, dict[HloValue, None]] = {}
        self.readers: dict[HloValue, set[Node]] = defaultdict(set)  # those that have yet to run
        self.growth: dict[Node, int] = {}  # of the memory in use, in bytes, if the step ran now
        self.released: set[Node] = set()  # the steps that follow a barrier
        for step in steps:
            self.add(step)
        for earlier, later in pairwise(computation.effects):
            self.require(earlier, later)

        self.destroyers = _destroyers(steps, replaces, aliasing)
        self.endangered: dict[Node, set[HloValue]] = {}  # what a step would destroy while others have yet to read it
        for value, destroyers in self.destroyers.items():
            for step in destroyers:
                self.endangered.setdefault(step, set()).add(value)
        for value in self.readers.keys() | self.destroyers.keys():
            self.note_readers(value)

    def add(self, step: Node) -> None:
        is_barrier = step.op is Op.OPT_BARRIER
        operands = step.operands[0].operands if is_barrier else step.operands
        for earlier in (value_of(x).node for x in operands):
            if earlier in self.place:
                self.require(earlier, step)
                if not is_barrier and (earlier in self.released or earlier.op is Op.OPT_BARRIER):
                    self.released.add(step)
        self.reads[step] = {} if is_barrier else dict.fromkeys(map(stored_value, operands))
        for value in self.reads[step]:
            self.readers[value].add(step)
        self.growth[step] = sum([shape.nbytes for shape in step.type.leaves()])

    def require(self, earlier: Node, later: Node) -> None:
        self.followers[earlier].append(later)
        self.awaited[later] += 1

    def note_readers(self, value: HloValue) -> list[Node]:
        """Take account of how few readers a value has left, and return the steps that this matters to."""
        left, destroyers = self.readers[value], self.destroyers.get(value, ())
        if len(left) > 1:
            return []
        if value.node in self.place and value not in self.kept:
            for step in left:
                self.growth[step] -= value.shape.nbytes
        for step in destroyers:
            if left <= {step}:
                self.endangered[step].discard(value)
        return [*left, *destroyers]

    def priority(self, step: Node) -> tuple[int, bool, bool, int]:
        """If every step would force a copy, the smallest copy is made.

        What one barrier releases is finished ahead of the next, so that what is rematerialised is soon freed.
        """
        may_wait = step.op is Op.HOST_CALL and not step.operands and step.has_effects  # for a feed or a collective
        copied = sum(value.shape.nbytes for value in self.endangered.get(step, ()))
        return max(copied, may_wait), self.growth[step] > 0, step not in self.released, self.place[step]

    def run(self) -> list[Node]:
        ready = sorted([self.priority(step) for step in self.steps if not self.awaited[step]])
        order: dict[Node, None] = {}
        while ready:
            step = self.steps[heapq.heappop(ready)[-1]]
            if step in order:
                continue  # a priority only ever improves, so this entry is an older one
            order[step] = None
            changed = list(self.followers[step])
            for follower in changed:
                self.awaited[follower] -= 1
            for value in self.reads[step]:
                self.readers[value].discard(step)
                changed += self.note_readers(value)
            for each in dict.fromkeys(changed):
                if not self.awaited[each] and each not in order:
                    heapq.heappush(ready, self.priority(each))
        return list(order)


def _destroyers(
    steps: list[Node], replaces: dict[HloValue, HloValue], aliasing: AliasAnalysis
) -> dict[HloValue, list[Node]]:
    """The steps that would like to write over each value."""
    destroyers: dict[HloValue, list[Node]] = defaultdict(list)
    for step in steps:
        for i in aliasing.updates(step).values():
            destroyers[stored_value(step.operands[i])].append(step)
    for result, parameter in replaces.items():
        if (maker := aliasing.original(result).node).op not in (Op.PARAMETER, Op.CONSTANT):
            destroyers[parameter].append(maker)
    return destroyers
