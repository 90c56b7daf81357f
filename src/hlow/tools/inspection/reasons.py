"""Why one kernel stores a value for another, rather than being fused with it.

The fuser keeps no record, which would slow every compile, so this reads its rules back from the kernels that it made.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from hlow.analysis import heroes
from hlow.buffers.thunks import Launch, Plan, Slice, Space, Thunk, sequences_in, walk
from hlow.indexing import maps
from hlow.ir import Computation, Node, Op
from hlow.tools.inspection.cost_analysis import instructions_in, name_of
from hlow.tools.inspection.steps import Leaf, leaves_of, read_by, written_by


class Unfused(NamedTuple):
    producer: int
    consumer: int
    shape: str
    reason: str


def unfused_in(plan: Plan) -> list[Unfused]:
    """Each value that passes from one kernel to another of the same loop or branch."""
    numbers: dict[Thunk, int] = {thunk: i for i, thunk in enumerate(leaves_of(plan))}
    found = []
    for sequence in [plan.thunks, *(each for thunk in walk(plan.thunks) for each in sequences_in(thunk))]:
        for (producer, result), readers in _readers(sequence).items():
            each, kernels = producer.outputs[result], [x for x in readers if isinstance(x, Launch)]
            is_kept = len(kernels) < len(readers)
            for consumer in kernels:
                ends = producer.node, result, consumer.node, consumer.inputs.index(each)
                reason = _why_stored(*ends, readers=len(kernels), is_kept=is_kept)
                shape = producer.node.attrs["calls"].results[result].shape
                found.append(Unfused(numbers[producer], numbers[consumer], str(shape), reason))
    return sorted(set(found))


def _readers(sequence: list[Thunk]) -> dict[tuple[Launch, int], list[Thunk | None]]:
    """For each result of each kernel, the thunks that read it; and None if it is the program's own result."""
    makers: dict[Slice, tuple[Launch, int]] = {}
    readers: dict[tuple[Launch, int], list[Thunk | None]] = defaultdict(list)
    for thunk in sequence:
        inside = list(walk([thunk]))
        for each in {each for x in inside for each in read_by(x) if each in makers}:
            readers[makers[each]].append(thunk)
        for each in [each for x in inside if isinstance(x, Leaf) for each in written_by(x)]:
            makers.pop(each, None)
        if isinstance(thunk, Launch):
            makers |= {each: (thunk, i) for i, each in enumerate(thunk.outputs)}
    for each, maker in makers.items():
        readers[maker] += [None] * (each.space is Space.OUTPUT)
    return readers


def _why_stored(producer: Node, result: int, consumer: Node, operand: int, *, readers: int, is_kept: bool) -> str:
    """Both are fusions. `is_kept` says that the value is also a result, or is wanted by something that is no kernel."""
    made, taker = producer.attrs["calls"].results[result], consumer.attrs["calls"]
    parameter, own = taker.parameters[operand], heroes.hero_of(taker)
    first, second = _anchor(producer), _anchor(consumer)
    if own and any(x is parameter and i not in heroes.fused_operands(own) for i, x in enumerate(own.operands)):
        use = "updates it in" if parameter in heroes.updated_operands(own) else "reads it from"
        return f"the {name_of(own)} {use} memory"
    if first and heroes.is_hero(first) and first.op not in heroes.MATMULS:
        return f"nothing fuses after the {name_of(first)}"
    if first and second:
        return f"the {name_of(second)} needs loops of its own, as does the {first.op} before it"
    if own and own.op in heroes.MATMULS and made.op in maps.MOVES | maps.CHOICES:
        return f"a {own.op} cannot read through this {made.op}"
    if is_kept:
        return "it must be in memory anyway, as a result or for control flow or a call"
    if readers > 1:
        return f"{readers} kernels read it, and " + (
            f"a {first.op} is never repeated" if first else "storing it costs less than computing it in each"
        )
    return _why_one_reader_does_not_compute(made, first, taker, parameter)


def _why_one_reader_does_not_compute(made: Node, anchor: Node | None, taker: Computation, parameter: Node) -> str:
    users = taker.users[parameter]
    moves = [x.op for x in users if not x.op.elementwise and x.op is not Op.FUSION]
    if moves and (anchor or made.op in maps.REDUCTIONS):
        return f"a {(anchor or made).op}'s result is read through a {moves[0]}, not once for each element"
    if anchor:
        return f"its reader does not make one result for each element of the {anchor.op}"
    if any(shape.size > made.shape.size for x in taker.nodes for shape in x.type.leaves()) or len(users) > 1:
        return "its elements are read many times, and storing them costs less than computing them each time"
    return "one kernel would be past a limit on size or operands, or could not update an array in place"


def _anchor(fusion: Node) -> Node | None:
    """The instruction that decides a kernel's loops."""
    inside = instructions_in(fusion.attrs["calls"])
    return next(
        (x for x in inside if x.op is not Op.FUSION and (heroes.is_hero(x) or heroes.is_long_reduction(x))), None
    )
