"""Buffer assignment: give every value a slice, and every step a thunk. In XLA: BufferAssigner and ThunkEmitter.

The entry, a loop's body and a branch are all handled alike. Each is given the slices that hold its parameters and the
slices where its results must end up. An update takes over its operand's memory if nothing else needs it; a result is
made right in its destination if that is free by then; and `copy_insertion` copies whatever is left.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from hlow.analysis.aliasing import AliasAnalysis
from hlow.analysis.arrays import HloValue, results_of, stored_value
from hlow.buffers.copy_insertion import copy_before_update, copy_results, fill_pattern, find_copies
from hlow.buffers.live_ranges import LiveRanges
from hlow.buffers.scheduling import schedule
from hlow.buffers.stacking import independent_trips
from hlow.buffers.thunks import Call, Copy, Fill, For, Launch, Plan, Slice, Space, Switch, Thunk, While, sequences_in
from hlow.ir import Computation, Node, Op
from hlow.ir.records import dataclass

_WORTH_ALTERNATING = 1024  # bytes
_WORTH_OVERWRITING = 1 << 20  # bytes; to save less scratch, the proof is not worth its time


def assign_entry(entry: Computation, workspace: Callable[[Node], int], donated: Collection[int]) -> Plan:
    outputs = [Slice(x.shape.nbytes, Space.OUTPUT, i) for i, x in enumerate(entry.results)]
    inputs = [Slice(x.shape.nbytes, Space.INPUT, i) for i, x in enumerate(entry.parameters)]
    shared = _Shared(workspace)
    donations = _match_donations(entry, donated, shared.aliasing) if donated else {}
    for output, given in donations.items():
        inputs[given] = outputs[output]
    thunks = _Sequence(shared, entry, inputs, {inputs[i] for i in donated}, outputs).thunks()
    shapes = [tuple(x.shape for x in nodes) for nodes in (entry.parameters, entry.results)]
    return Plan(thunks, shapes[0], shapes[1], shared.constants, 0, donations)


def _match_donations(entry: Computation, donated: Collection[int], aliasing: AliasAnalysis) -> dict[int, int]:
    """Pair outputs with donated inputs of their shape: first those that they are updates of, then in order."""
    spare = {entry.parameters[i]: i for i in sorted(donated)}
    pairs: dict[int, int] = {}
    for i, result in enumerate(entry.results):
        original = aliasing.original(stored_value(result)).node
        if original in spare and original.type == result.type:
            pairs[i] = spare.pop(original)
    by_shape: dict[Any, list[int]] = {}
    for parameter, number in reversed(spare.items()):
        by_shape.setdefault(parameter.type, []).append(number)
    for i, result in enumerate(entry.results):
        if i not in pairs and by_shape.get(result.type):
            pairs[i] = by_shape[result.type].pop()
    return pairs


class _Shared:
    """What all the sequences of a plan share."""

    def __init__(self, workspace: Callable[[Node], int]) -> None:
        self.workspace, self.aliasing = workspace, AliasAnalysis()
        self.constants: list[np.ndarray[Any, Any]] = []
        self.slices: dict[Any, Slice] = {}

    def constant(self, node: Node) -> Slice:
        key = node.attrs_key, node.dtype
        if key not in self.slices:
            self.slices[key] = Slice(node.shape.nbytes, Space.CONSTANT, len(self.constants))
            self.constants.append(np.ascontiguousarray(node.attrs["value"]))
        return self.slices[key]


@dataclass(eq=False)
class _Storage:
    """The memory of a value and of those that replace it in place, live from step `birth` to step `death`."""

    slice: Slice
    birth: int
    death: float
    is_placed: bool = False  # whether its slice is settled, or only scratch for now


class _Sequence:
    """The thunks of one computation. It may overwrite the `writable` ones among its `arguments`."""

    def __init__(
        self,
        shared: _Shared,
        computation: Computation,
        arguments: Sequence[Slice],
        writable: Collection[Slice],
        destinations: Sequence[Slice],
    ) -> None:
        self.shared, self.aliasing, self.destinations = shared, shared.aliasing, destinations
        self.results = [stored_value(x) for x in computation.results]
        parameters = {argument: HloValue(x) for x, argument in zip(computation.parameters, arguments)}
        replaces = {result: parameters[to] for result, to in zip(self.results, destinations) if to in parameters}
        self.live = live = LiveRanges(schedule(computation, replaces, self.aliasing), self.results)

        self.storage: dict[HloValue, _Storage] = {}
        read_only = set()
        for x, argument in zip(map(HloValue, computation.parameters), arguments):
            self.storage[x] = _Storage(argument, -1, live.last_use.get(x, -1), is_placed=True)
            if argument not in writable:
                read_only.add(x)
        for x in (HloValue(node) for node in computation.nodes if node.op is Op.CONSTANT):
            self.storage[x] = _Storage(shared.constant(x.node), -1, math.inf, is_placed=True)
            read_only.add(x)
        self.occupants = {argument: self.storage[value] for argument, value in parameters.items()}

        self.updates = find_copies(live, read_only, self.aliasing)
        for i, step in enumerate(live.steps):
            for result in results_of(step):
                self.place(result, i)
        for result, destination in zip(self.results, destinations):
            self.move_into(self.storage[result], destination)

    def place(self, result: HloValue, birth: int) -> None:
        death = self.live.last_use.get(result, birth)
        if operand := self.updates.in_place.get(result):
            self.storage[result] = self.storage[operand]
            self.storage[result].death = death
        else:
            self.storage[result] = _Storage(Slice(result.shape.nbytes), birth, death)

    def move_into(self, storage: _Storage | None, destination: Slice) -> None:
        """Have a result made in its destination, if what is there is no longer needed when it begins.

        The same then goes for an operand that the result's kernel can overwrite, and so on back.
        """
        occupant = self.occupants.get(destination)
        while storage and not storage.is_placed and (not occupant or self.is_done_with(occupant, storage)):
            storage.slice, storage.is_placed = destination, True
            storage = self.overwritable_by(storage) if destination.nbytes >= _WORTH_OVERWRITING else None

    def overwritable_by(self, new: _Storage) -> _Storage | None:
        operands = (self.storage[x] for x in self.live.operands[self.live.steps[new.birth]])
        ending = (old for old in operands if old.death == new.birth and not old.is_placed)
        return next(
            (old for old in ending if old.slice.nbytes == new.slice.nbytes and self.is_done_with(old, new)), None
        )

    def is_done_with(self, old: _Storage, new: _Storage) -> bool:
        if old.death != new.birth:
            return old.death < new.birth
        step = self.live.steps[new.birth]
        if step.op is not Op.FUSION or self.aliasing.updates(step):
            return False
        result = next(value.number for value in results_of(step) if self.storage[value] is new)
        reads = [j for j, x in enumerate(self.live.operands[step]) if self.storage[x] is old]
        return all(self.aliasing.may_overwrite(step, j, result) for j in reads)

    def thunks(self) -> list[Thunk]:
        thunks: list[Thunk] = []
        for step, operands in self.live.operands.items():
            results = results_of(step)
            if step.op is Op.FUSION and not any(x in self.live.last_use for x in results):
                continue  # a fill that only unset state was to start from
            inputs, outputs = [self.storage[x].slice for x in operands], [self.storage[x].slice for x in results]
            for result, output in zip(results, outputs):
                if operand := self.updates.copied.get(result):
                    thunks += copy_before_update(operand, self.storage[operand].slice, output)
            thunks += self.loop(step, inputs, outputs) if step.op is Op.LOOP else [self.thunk(step, inputs, outputs)]
        return thunks + copy_results([(self.storage[x].slice, to) for x, to in zip(self.results, self.destinations)])

    def nested(self, callee: Computation, arguments: list[Slice], own: list[Slice], into: list[Slice]) -> list[Thunk]:
        return _Sequence(self.shared, callee, arguments, set(own), into).thunks()

    def thunk(self, step: Node, inputs: list[Slice], outputs: list[Slice]) -> Thunk:
        if step.op is Op.SWITCH:
            return Switch(inputs[0], [self.nested(branch, inputs[1:], outputs, outputs) for branch in step.callees])
        if step.op is not Op.FUSION:
            updated = {operand: outputs[result] for result, operand in self.aliasing.updates(step).items()}
            return Call(step, [updated.get(i, each) for i, each in enumerate(inputs)], outputs)
        if (pattern := fill_pattern(step)) is not None:
            return Fill(outputs[0], pattern)
        return Launch(step, inputs, outputs, Slice(self.shared.workspace(step)))

    def loop(self, step: Node, inputs: list[Slice], state: list[Slice]) -> list[Thunk]:
        invariants, count = inputs[len(state) :], step.attrs["trip_count"]

        def trip(before: list[Slice], after: list[Slice]) -> list[Thunk]:
            return self.nested(step.attrs["body"], before + invariants, before, after)

        body = trip(state, state)
        if count < 0:
            predicate = Slice(1)
            condition = self.nested(step.attrs["condition"], state + invariants, [], [predicate])
            return [While(condition, predicate, body, step.origin)]
        # State that cannot be updated in place, such as a stencil's, is double-buffered.
        copied = {x.destination for x in body if isinstance(x, Copy) and x.source.nbytes >= _WORTH_ALTERNATING}
        unset = [state[i] for i in sorted(self.live.unset[step])]
        if copied.isdisjoint(state) or any(map(sequences_in, body)):
            return [For(count, body, unset, step.origin, independent_trips(step, state, invariants, body))]
        other = [Slice(each.nbytes) if each in copied else each for each in state]
        pairs = For(count // 2, [For(1, trip(state, other)), For(1, trip(other, state))], unset, step.origin)
        return [pairs, For(1, body)] if count % 2 else [pairs]
