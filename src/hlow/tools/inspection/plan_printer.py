"""A plan as text, with the memory that each step reads and writes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import count

from hlow.backends.code import Emitted
from hlow.buffers.thunks import For, Plan, Switch, Thunk, sequences_in
from hlow.tools.inspection.steps import Leaf, emitter_of, read_by, written_by


def plan_text(plan: Plan, emitted: Mapping[Thunk, Emitted]) -> str:
    numbers = count()

    def lines(thunks: Sequence[Thunk], indent: str) -> Iterator[str]:
        for thunk in thunks:
            if isinstance(thunk, Leaf):
                written, read = (", ".join(map(str, slices)) for slices in (written_by(thunk), read_by(thunk)))
                yield f"{indent}#{next(numbers)} {written} = {emitter_of(thunk, emitted)}({read})"
                continue
            if isinstance(thunk, Switch):
                heads = [f"case {thunk.choice} = {i}" for i, _ in enumerate(thunk.branches)]
            else:
                heads = [f"{thunk.count} times"] if isinstance(thunk, For) else ["test", f"while {thunk.predicate}"]
            for head, sequence in zip(heads, sequences_in(thunk)):
                yield f"{indent}{head}:"
                yield from lines(sequence, indent + "  ")

    return "\n".join([f"scratch: {plan.scratch_bytes} bytes", *lines(plan.thunks, ""), ""])
