"""The plan checker, a proof that no two live values overlap: run the plan on names in place of numbers.

It shares no reasoning with buffer assignment. A write destroys whatever overlaps it, and each read must find the
value that its instruction asks for.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict

from hlow.analysis.aliasing import AliasAnalysis
from hlow.analysis.arrays import HloValue, stored_value
from hlow.buffers.thunks import Call, Copy, Fill, For, Launch, Plan, Slice, Space, Switch, Thunk, While
from hlow.ir import Node, Op
from hlow.ir.records import NamedTuple


class OverlapError(AssertionError):
    """The plan is wrong, which is hlow's fault and not the program's."""


def check_plan(plan: Plan) -> None:
    _Checker(plan).run(plan.thunks, repeats=True)


class _Contents(NamedTuple):
    """What a slice holds. It has a name only while the run of the sequence that made it lasts."""

    value: HloValue | None
    run: int


_NAMELESS = _Contents(None, -1)


class _SymbolicMemory:
    """The slices that are intact, and a journal by which a branch's writes can be undone."""

    def __init__(self, scratch_bytes: int) -> None:
        self.scratch_bytes = scratch_bytes
        self.holds: dict[Slice, _Contents] = {}
        self.starts: list[int] = []  # the offsets of the scratch slices among them, in order
        self.at: dict[int, Slice] = {}
        self.journal: list[tuple[Slice, _Contents | None]] = []

    def read(self, each: Slice) -> _Contents:
        if (contents := self.holds.get(each)) is None and _takes_scratch(each):
            raise OverlapError(f"{each} is read, but was never written or has been overwritten")
        return contents or _NAMELESS

    def write(self, each: Slice, contents: _Contents) -> None:
        if each.space is Space.CONSTANT:
            raise OverlapError(f"{each} is written")
        if each not in self.holds and _takes_scratch(each):
            if each.offset + each.nbytes > self.scratch_bytes:
                raise OverlapError(f"{each} lies beyond the arena")
            while below := bisect_left(self.starts, each.offset + each.nbytes):
                other = self.at[self.starts[below - 1]]
                if other.offset + other.nbytes <= each.offset:
                    break
                self.change(other, None)
        self.change(each, contents)

    def change(self, each: Slice, contents: _Contents | None) -> None:
        """None destroys the slice."""
        before = self.holds.pop(each, None)
        self.journal.append((each, before))
        if contents:
            self.holds[each] = contents
        if (before is None) != (contents is None) and _takes_scratch(each):
            place = bisect_left(self.starts, each.offset)
            if contents:
                self.starts.insert(place, each.offset)
                self.at[each.offset] = each
            else:
                del self.starts[place]

    def undo(self, mark: int) -> dict[Slice, _Contents | None]:
        """Go back to when the journal had this length. Returns how the slices that had changed since were left."""
        changes = self.journal[mark:]
        outcome = {each: self.holds.get(each) for each, _ in changes}
        for each, before in reversed(changes):
            self.change(each, before)
        del self.journal[mark:]
        return outcome


def _takes_scratch(each: Slice) -> bool:
    return each.space is Space.SCRATCH and each.nbytes > 0


class _Checker:
    def __init__(self, plan: Plan) -> None:
        self.memory, self.aliasing = _SymbolicMemory(plan.scratch_bytes), AliasAnalysis()
        self.runs = 0  # of sequences, so far

    def run(self, thunks: list[Thunk], *, repeats: bool) -> None:
        self.runs += 1
        run, memory, made = self.runs, self.memory, set[Node]()
        trips = (True, False) if repeats else (False,)  # a second trip finds what the first one destroyed
        for thunk in thunks:
            match thunk:
                case Launch() | Call():
                    self.execute(thunk, run, made)
                case Copy(source, destination):
                    memory.write(destination, memory.read(source))
                    memory.read(source)
                case Fill(destination):
                    memory.write(destination, _NAMELESS)
                case While(condition, predicate, body):
                    for again in trips:
                        self.run(condition, repeats=again)
                        memory.read(predicate)
                        self.run(body, repeats=again)
                    if repeats:
                        self.run(condition, repeats=False)  # a loop ends with its condition
                case For(_, body, unset):
                    for each in unset:
                        memory.write(each, _NAMELESS)
                    for again in trips:
                        self.run(body, repeats=again)
                case Switch(choice, branches):
                    memory.read(choice)
                    self.switch(branches, repeats)

    def switch(self, branches: list[list[Thunk]], repeats: bool) -> None:
        """Afterwards a slice is intact if every branch leaves it so."""
        memory, outcomes = self.memory, defaultdict[Slice, list[_Contents | None]](list)
        for branch in branches:
            mark = len(memory.journal)
            self.run(branch, repeats=repeats)
            for each, contents in memory.undo(mark).items():
                outcomes[each].append(contents)
        merged = {}
        for each, found in outcomes.items():
            cases = {*found, memory.holds.get(each)} if len(found) < len(branches) else set(found)
            if None not in cases:
                merged[each] = cases.pop() if len(cases) == 1 else _NAMELESS
            memory.change(each, None)
        for each, contents in merged.items():
            memory.change(each, contents)

    def execute(self, thunk: Launch | Call, run: int, made: set[Node]) -> None:
        node, memory = thunk.node, self.memory
        for operand, each in zip(node.operands, thunk.inputs):
            wanted, contents = stored_value(operand), memory.read(each)
            found = contents.value if contents.run == run else None
            # The result of a loop, a branch or a fill has no name, and may be a copy of any value.
            expected = found
            if wanted.node in made:
                expected = wanted
            elif wanted.node.op is Op.PARAMETER:
                expected = None
            if each.nbytes and found != expected:
                raise OverlapError(f"{node} reads {each} for {wanted}, but finds {found}")
        for i in self.aliasing.updates(node):
            memory.read(thunk.outputs[i])
        workspace = [thunk.workspace] if isinstance(thunk, Launch) and thunk.workspace.nbytes else []
        for each in workspace:
            memory.write(each, _NAMELESS)
        for i, each in enumerate(thunk.outputs):
            memory.write(each, _Contents(HloValue(node, i), run))
        for each in (*workspace, *thunk.inputs, *thunk.outputs):  # none landed on another, except as its very self
            memory.read(each)
        made.add(node)
