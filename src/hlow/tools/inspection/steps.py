"""A plan's thunks as a numbered list of steps: kernels, copies, fills and calls."""

from __future__ import annotations

import bisect
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from hlow.analysis.heroes import is_hero
from hlow.backends.code import Emitted
from hlow.buffers.thunks import (
    Call,
    Copy,
    Fill,
    For,
    Launch,
    Plan,
    Slice,
    Space,
    Switch,
    Thunk,
    While,
    sequences_in,
    slices_of,
    walk,
)
from hlow.errors import Source, Span
from hlow.ir import Node, Op, Origin
from hlow.tools.inspection import cost_analysis

_PLUMBING = (Op.PARAMETER, Op.CONSTANT, Op.TUPLE, Op.GET_TUPLE_ELEMENT, Op.BROADCAST, Op.RESHAPE)
_WIDEST_EXCERPT = 200

Leaf = Launch | Call | Copy | Fill


@dataclass
class PlanStep:
    number: int
    kind: str  # kernel, copy, fill or call
    emitter: str
    within: list[str]  # the loops and branches around it, outermost first
    bytes: int
    flops: int = 0
    ops: list[str] = field(default_factory=list)
    primitives: list[str] = field(default_factory=list)  # of JAX's that the ops came from, if the program says
    scopes: list[str] = field(default_factory=list)  # that those were in, such as `jit(f)/encoder/attention`
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)  # of the program's text
    sources: list[str] = field(default_factory=list)  # in the code that made the program
    after: list[int] = field(default_factory=list)  # the steps whose results it reads
    reason: str = ""  # for a copy


def leaves_of(plan: Plan) -> list[Leaf]:
    """The thunk of each step."""
    return [thunk for thunk in walk(plan.thunks) if isinstance(thunk, Leaf)]


def written_by(thunk: Leaf) -> list[Slice]:
    return thunk.outputs if isinstance(thunk, Launch | Call) else [thunk.destination]


def read_by(thunk: Thunk) -> list[Slice]:
    if isinstance(thunk, Launch | Call):
        return thunk.inputs
    return [] if isinstance(thunk, Fill) else slices_of(thunk)[:1]


def describe(plan: Plan, emitted: Mapping[Thunk, Emitted]) -> list[PlanStep]:
    steps, writers, shapes = list[PlanStep](), dict[Slice, int](), _shapes_of(plan)
    for number, (thunk, within) in enumerate(_placed(plan.thunks, [], count(1))):
        nbytes = cost_analysis.bytes_of(thunk) if isinstance(thunk, Launch) else sum(x.nbytes for x in slices_of(thunk))
        kind = "kernel" if isinstance(thunk, Launch) else type(thunk).__name__.lower()
        step = PlanStep(number, kind, emitter_of(thunk, emitted), within, nbytes)
        step.after = sorted({writers[each] for each in read_by(thunk) if each in writers})
        if isinstance(thunk, Launch | Call):
            _add_instructions(step, thunk)
        else:
            step.outputs = [shapes.get(thunk.destination, f"{thunk.destination.nbytes} bytes")]
            if isinstance(thunk, Copy):
                step.inputs, step.reason = step.outputs, thunk.reason
        writers |= dict.fromkeys(written_by(thunk), number)
        steps.append(step)
    for step in reversed(steps):  # one that the compiler made up, such as packing, is there for the step that reads it
        for number in step.after:
            steps[number].sources = steps[number].sources or step.sources
    return steps


def instructions_of(thunk: Leaf) -> list[Node]:
    if isinstance(thunk, Launch):
        nodes = cost_analysis.instructions_in(thunk.node.attrs["calls"])
        return [x for x in nodes if x.op not in _PLUMBING] or list(thunk.node.attrs["calls"].results)
    return [thunk.node] if isinstance(thunk, Call) else []


def _add_instructions(step: PlanStep, thunk: Launch | Call) -> None:
    nodes = sorted(instructions_of(thunk), key=_weight, reverse=True)
    origins = [x.origin for x in nodes if x.origin]
    step.ops = list(dict.fromkeys(map(cost_analysis.name_of, nodes)))
    step.primitives = list(dict.fromkeys(x.op_name.rpartition("/")[2].rstrip(":") for x in origins if x.op_name))
    step.scopes = list(dict.fromkeys(x.op_name.rpartition("/")[0] for x in origins if "/" in x.op_name))
    step.inputs, step.outputs = [str(x.type) for x in thunk.node.operands], list(map(str, thunk.node.type.leaves()))
    step.flops = cost_analysis.flops_of(thunk.node.attrs["calls"]) if isinstance(thunk, Launch) else 0
    step.lines = sorted({line_of(x.span) for x in origins if x.span})
    step.sources = sources_of(origins)


def sources_of(origins: Sequence[Origin]) -> list[str]:
    return [f"{file}:{line}" for file, line in sorted({(x.source_file, x.source_line) for x in origins}) if file]


def _weight(node: Node) -> tuple[bool, float]:
    """The ops that say most about a kernel are named first."""
    return is_hero(node), cost_analysis.flops_at(node) * max(node.op.row.cost, 1)


def emitter_of(thunk: Leaf, emitted: Mapping[Thunk, Emitted]) -> str:
    if thunk in emitted:
        return emitted[thunk].emitter
    if isinstance(thunk, Call):
        asked = thunk.node.attrs["request"].root if thunk.node.op is Op.HOST_CALL else thunk.node
        return str(asked.attrs.get("custom_call_target", asked.op))
    return "library" if isinstance(thunk, Launch) else type(thunk).__name__.lower()


def _shapes_of(plan: Plan) -> dict[Slice, str]:
    shapes = {}
    for thunk in leaves_of(plan):
        for each in slices_of(thunk):
            if each.space in (Space.INPUT, Space.OUTPUT):
                shapes[each] = str((plan.inputs if each.space is Space.INPUT else plan.outputs)[each.number])
        if isinstance(thunk, Launch | Call):
            types = [*(x.type for x in thunk.node.operands), *thunk.node.type.leaves()]
            shapes |= dict(zip(slices_of(thunk), map(str, types)))
    return shapes


def _placed(thunks: Sequence[Thunk], within: list[str], numbers: Iterator[int]) -> Iterator[tuple[Leaf, list[str]]]:
    for thunk in thunks:
        if isinstance(thunk, Leaf):
            yield thunk, within
        elif isinstance(thunk, For) and thunk.count == 1:
            yield from _placed(thunk.body, within, numbers)
        else:
            for label, sequence in zip(_labels(thunk, next(numbers)), sequences_in(thunk)):
                yield from _placed(sequence, [*within, label], numbers)


class LoopNote(NamedTuple):
    loop: int
    source: str
    note: str


def loop_notes(plan: Plan, threading: Mapping[Thunk, str]) -> list[LoopNote]:
    """For each loop that the passes have considered, whether it was tiled and runs in parallel, or why not."""
    numbered = (x for x in walk(plan.thunks) if not isinstance(x, Leaf) and not (isinstance(x, For) and x.count == 1))
    notes = []
    for number, thunk in enumerate(numbered, 1):
        origin = (None if isinstance(thunk, Switch) else thunk.origin) or Origin()
        tiling = "" if thunk in threading and origin.tiling.startswith("not") else origin.tiling
        if note := "; ".join(filter(None, [tiling, threading.get(thunk)])):
            sources = sources_of([origin]) or [f"line {line_of(origin.span)}" if origin.span else ""]
            notes.append(LoopNote(number, os.path.basename(sources[0]), note))
    return notes


def _labels(thunk: While | For | Switch, number: int) -> list[str]:
    if isinstance(thunk, Switch):
        return [f"switch {number} case {i}" for i, _ in enumerate(thunk.branches)]
    return [f"loop {number} x{thunk.count}"] if isinstance(thunk, For) else [f"loop {number} test", f"loop {number}"]


def line_of(span: Span) -> int:
    """As `Span.line`, but quick when it is asked of every instruction."""
    return bisect.bisect(_line_starts(span.source), span.start)


def excerpt_of(span: Span) -> str:
    start = _line_starts(span.source)[line_of(span) - 1]
    return span.source.text[start : start + _WIDEST_EXCERPT].partition("\n")[0].strip()


@functools.lru_cache(maxsize=1)
def _line_starts(source: Source) -> list[int]:
    return [0, *(found.end() for found in re.finditer("\n", source.text))]
