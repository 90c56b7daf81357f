"""Buffer assignment: which values share memory, and the copies that make that safe.

The entry, a loop's body and a branch are all handled alike. Each is given the slices that hold its parameters and the
slices where its results must end up. An update takes over its operand's memory if nothing else needs it; a result is
made right in its destination if that is free by then; and whatever is left is copied.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hlow.analysis.aliasing import InPlace
from hlow.analysis.arrays import Value, results_of, stored_value
from hlow.analysis.splats import splat_value
from hlow.buffers.scheduling import schedule
from hlow.buffers.stacking import stacked_state
from hlow.buffers.thunks import Call, Copy, Fill, For, Launch, Plan, Slice, Space, Switch, Thunk, While, sequences_in
from hlow.ir import Computation, Node, Op

_WORTH_ALTERNATING = 4096  # bytes
_WORTH_OVERWRITING = 1 << 20  # bytes; to save less scratch, the proof is not worth its time


def assign_entry(entry: Computation, workspace: Callable[[Node], int], donated: Collection[int]) -> Plan:
    outputs = [Slice(x.shape.nbytes, Space.OUTPUT, i) for i, x in enumerate(entry.results)]
    inputs = [Slice(x.shape.nbytes, Space.INPUT, i) for i, x in enumerate(entry.parameters)]
    program = _Program(workspace)
    donations = _match_donations(entry, donated, program.in_place) if donated else {}
    for output, given in donations.items():
        inputs[given] = outputs[output]
    thunks = _Sequence(program, entry, inputs, {inputs[i] for i in donated}, outputs).thunks()
    shapes = [tuple(x.shape for x in nodes) for nodes in (entry.parameters, entry.results)]
    return Plan(thunks, shapes[0], shapes[1], program.constants, 0, donations)


def _match_donations(entry: Computation, donated: Collection[int], in_place: InPlace) -> dict[int, int]:
    """Pair outputs with donated inputs of their shape: first those that they are updates of, then in order."""
    spare = {entry.parameters[i]: i for i in sorted(donated)}
    pairs: dict[int, int] = {}
    for i, result in enumerate(entry.results):
        first = in_place.first(stored_value(result)).node
        if first in spare and first.type == result.type:
            pairs[i] = spare.pop(first)
    by_shape: dict[Any, list[int]] = {}
    for parameter, number in reversed(spare.items()):
        by_shape.setdefault(parameter.type, []).append(number)
    for i, result in enumerate(entry.results):
        if i not in pairs and by_shape.get(result.type):
            pairs[i] = by_shape[result.type].pop()
    return pairs


class _Program:
    """What all the sequences of a plan share."""

    def __init__(self, workspace: Callable[[Node], int]) -> None:
        self.workspace, self.in_place = workspace, InPlace()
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
    """The memory of a value and of those that replace it in place, needed from step `birth` to step `death`."""

    slice: Slice
    birth: int
    death: float
    is_writable: bool = True
    is_placed: bool = False  # whether its slice is settled, or only scratch for now


class _Sequence:
    """The thunks of one computation. It may overwrite the `writable` ones among its `arguments`."""

    def __init__(
        self,
        program: _Program,
        computation: Computation,
        arguments: Sequence[Slice],
        writable: Collection[Slice],
        destinations: Sequence[Slice],
    ) -> None:
        self.program, self.in_place, self.destinations = program, program.in_place, destinations
        self.results = [stored_value(x) for x in computation.results]
        parameters = {argument: Value(x) for x, argument in zip(computation.parameters, arguments)}
        replaces = {result: parameters[to] for result, to in zip(self.results, destinations) if to in parameters}
        self.steps = schedule(computation, replaces, self.in_place)
        self.operands = {step: [stored_value(x) for x in step.operands] for step in self.steps}
        self.unset = {step: stacked_state(step) for step in self.steps if step.op is Op.LOOP}
        self.last_use = self.last_uses()

        self.storage: dict[Value, _Storage] = {}
        for x, argument in zip(map(Value, computation.parameters), arguments):
            death = self.last_use.get(x, -1)
            self.storage[x] = _Storage(argument, -1, death, is_writable=argument in writable, is_placed=True)
        for constant in (x for x in computation.nodes if x.op is Op.CONSTANT):
            home = program.constant(constant)
            self.storage[Value(constant)] = _Storage(home, -1, math.inf, is_writable=False, is_placed=True)
        self.occupants = {argument: self.storage[value] for argument, value in parameters.items()}
        self.copied: dict[Value, Value] = {}  # results that start as a copy of an operand

        for i, step in enumerate(self.steps):
            self.place_results(i, step)
        for result, destination in zip(self.results, destinations):
            self.move_into(self.storage[result], destination)

    def last_uses(self) -> dict[Value, float]:
        """For each value that is read, the number of the last step to do so."""
        last: dict[Value, float] = {}
        for i, (step, operands) in enumerate(self.operands.items()):
            unset = self.unset.get(step, ())
            last.update({x: i for number, x in enumerate(operands) if number not in unset})
        return last | dict.fromkeys(self.results, math.inf)

    def place_results(self, i: int, step: Node) -> None:
        operands, updates, unset = self.operands[step], self.in_place.updates(step), self.unset.get(step, ())
        shared = {x for x, times in Counter(operands).items() if times > 1} if updates else set()
        for result in results_of(step):
            death, number = self.last_use.get(result, i), None if result.number in unset else updates.get(result.number)
            if number is not None and operands[number] not in shared and self.can_take_over(i, number, result):
                storage = self.storage[result] = self.storage[operands[number]]
                storage.death = death
            else:
                self.storage[result] = _Storage(Slice(result.shape.nbytes), i, death)
                if number is not None and step.op is not Op.SWITCH:  # a branch makes its own copies
                    self.copied[result] = operands[number]

    def can_take_over(self, i: int, operand: int, result: Value) -> bool:
        step = result.node
        value = self.operands[step][operand]
        if not self.storage[value].is_writable or self.last_use[value] != i:
            return False
        return step.op is not Op.FUSION or self.in_place.may_overwrite(step, operand, result.number)

    def move_into(self, storage: _Storage | None, destination: Slice) -> None:
        """Have a result made in its destination, if what is there is no longer needed when it begins.

        The same then goes for an operand that the result's kernel can overwrite, and so on back.
        """
        occupant = self.occupants.get(destination)
        while storage and not storage.is_placed and (not occupant or self.is_done_with(occupant, storage)):
            storage.slice, storage.is_placed = destination, True
            storage = self.overwritable_by(storage) if destination.nbytes >= _WORTH_OVERWRITING else None

    def overwritable_by(self, new: _Storage) -> _Storage | None:
        operands = (self.storage[x] for x in self.operands[self.steps[new.birth]])
        ending = (old for old in operands if old.death == new.birth and not old.is_placed)
        return next(
            (old for old in ending if old.slice.nbytes == new.slice.nbytes and self.is_done_with(old, new)), None
        )

    def is_done_with(self, old: _Storage, new: _Storage) -> bool:
        if old.death != new.birth:
            return old.death < new.birth
        step = self.steps[new.birth]
        if step.op is not Op.FUSION or self.in_place.updates(step):
            return False
        result = next(value.number for value in results_of(step) if self.storage[value] is new)
        reads = [j for j, x in enumerate(self.operands[step]) if self.storage[x] is old]
        return all(self.in_place.may_overwrite(step, j, result) for j in reads)

    def thunks(self) -> list[Thunk]:
        thunks: list[Thunk] = []
        for step, operands in self.operands.items():
            results = results_of(step)
            if step.op is Op.FUSION and not any(x in self.last_use for x in results):
                continue  # a fill that only unset state was to start from
            inputs, outputs = [self.storage[x].slice for x in operands], [self.storage[x].slice for x in results]
            for result, output in zip(results, outputs):
                if result in self.copied:
                    thunks += self.start_as(self.copied[result], output)
            thunks += self.loop(step, inputs, outputs) if step.op is Op.LOOP else [self.thunk(step, inputs, outputs)]
        return thunks + _parallel_copy([(self.storage[x].slice, to) for x, to in zip(self.results, self.destinations)])

    def start_as(self, source: Value, destination: Slice) -> list[Thunk]:
        if (pattern := _fill_pattern(source.node)) is not None:
            return [Fill(destination, pattern)]
        return _copy(self.storage[source].slice, destination, "it is updated, but still needed")

    def nested(self, callee: Computation, arguments: list[Slice], own: list[Slice], into: list[Slice]) -> list[Thunk]:
        return _Sequence(self.program, callee, arguments, set(own), into).thunks()

    def thunk(self, step: Node, inputs: list[Slice], outputs: list[Slice]) -> Thunk:
        if step.op is Op.SWITCH:
            return Switch(inputs[0], [self.nested(branch, inputs[1:], outputs, outputs) for branch in step.callees])
        if step.op is not Op.FUSION:
            return Call(step, inputs, outputs)
        if (pattern := _fill_pattern(step)) is not None:
            return Fill(outputs[0], pattern)
        return Launch(step, inputs, outputs, Slice(self.program.workspace(step)))

    def loop(self, step: Node, inputs: list[Slice], state: list[Slice]) -> list[Thunk]:
        invariants, count = inputs[len(state) :], step.attrs["trip_count"]

        def trip(before: list[Slice], after: list[Slice]) -> list[Thunk]:
            return self.nested(step.attrs["body"], before + invariants, before, after)

        body = trip(state, state)
        if count < 0:
            predicate = Slice(1)
            return [While(self.nested(step.attrs["condition"], state + invariants, [], [predicate]), predicate, body)]
        # State that cannot be updated in place, such as a stencil's, goes to and fro between two slices.
        copied = {x.destination for x in body if isinstance(x, Copy) and x.source.nbytes >= _WORTH_ALTERNATING}
        unset = [state[i] for i in sorted(self.unset[step])]
        if copied.isdisjoint(state) or any(map(sequences_in, body)):
            return [For(count, body, unset)]
        other = [Slice(each.nbytes) if each in copied else each for each in state]
        pairs = For(count // 2, [For(1, trip(state, other)), For(1, trip(other, state))], unset)
        return [pairs, For(1, body)] if count % 2 else [pairs]


def _fill_pattern(node: Node) -> int | None:
    """The 32-bit word that fills a fusion's one result, if one does."""
    if node.op is not Op.FUSION or node.operands or len(results := node.attrs["calls"].results) > 1:
        return None
    if (value := splat_value(results[0])) is None:
        return None
    data = value.tobytes()
    if not any(data):
        return 0
    return int.from_bytes(data, "little") if len(data) == 4 else None


def _copy(source: Slice, destination: Slice, reason: str) -> list[Thunk]:
    return [Copy(source, destination, reason)] if source.nbytes else []


def _parallel_copy(moves: list[tuple[Slice, Slice]]) -> list[Thunk]:
    """Copy results to their destinations as if all at once: a loop may swap its state."""
    moves = [(source, destination) for source, destination in moves if source is not destination]
    overwritten = {destination for _, destination in moves}
    saved = {source: Slice(source.nbytes) for source, _ in moves if source in overwritten}
    thunks = [thunk for source, spare in saved.items() for thunk in _copy(source, spare, "its place is needed")]
    for source, destination in moves:
        thunks += _copy(saved.get(source, source), destination, "it could not be made in its destination")
    return thunks
