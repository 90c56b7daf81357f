"""Copy insertion: the copies that make it safe for values to share memory. In XLA: CopyInsertion.

A loop, a scatter, a dynamic-update-slice or a custom call with an alias changes an operand in place, so that is copied
first if it is read-only or still live. A result is copied last if it could not be made in its destination. A copy is a
thunk, not an instruction.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container

from hlow.analysis.aliasing import AliasAnalysis
from hlow.analysis.arrays import HloValue
from hlow.analysis.splats import splat_value
from hlow.buffers.live_ranges import LiveRanges
from hlow.buffers.thunks import Copy, Fill, Slice, Thunk
from hlow.ir import Node, Op
from hlow.ir.records import NamedTuple


class UpdatePlan(NamedTuple):
    """Both map a result to the operand that it is an update of."""

    in_place: dict[HloValue, HloValue]  # it takes over the operand's memory
    copied: dict[HloValue, HloValue]  # it starts as a copy


def find_copies(live: LiveRanges, read_only: Container[HloValue], aliasing: AliasAnalysis) -> UpdatePlan:
    found = UpdatePlan({}, {})
    for i, (step, operands) in enumerate(live.operands.items()):
        if not (updates := aliasing.updates(step)):
            continue
        times, unset = Counter(operands), live.unset.get(step, ())
        for result, number in updates.items():
            if result in unset:
                continue
            operand = operands[number]
            is_spare = times[operand] == 1 and operand not in read_only and live.last_use[operand] == i
            if is_spare and (step.op is not Op.FUSION or aliasing.may_overwrite(step, number, result)):
                found.in_place[HloValue(step, result)] = operand
                times[operand] += 1  # a custom call may name it for a second result
            elif step.op is not Op.SWITCH:  # a branch makes its own copies
                found.copied[HloValue(step, result)] = operand
    return found


def copy_before_update(operand: HloValue, source: Slice, destination: Slice) -> list[Thunk]:
    if (pattern := fill_pattern(operand.node)) is not None:
        return [Fill(destination, pattern)]
    return _copy(source, destination, "it is updated, but still needed")


def copy_results(moves: list[tuple[Slice, Slice]]) -> list[Thunk]:
    """A parallel copy of results to their destinations, as if all at once: a loop may swap its state."""
    moves = [(source, destination) for source, destination in moves if source is not destination]
    overwritten = {destination for _, destination in moves}
    saved = {source: Slice(source.nbytes) for source, _ in moves if source in overwritten}
    thunks = [thunk for source, spare in saved.items() for thunk in _copy(source, spare, "its place is needed")]
    for source, destination in moves:
        thunks += _copy(saved.get(source, source), destination, "it could not be made in its destination")
    return thunks


def _copy(source: Slice, destination: Slice, reason: str) -> list[Thunk]:
    return [Copy(source, destination, reason)] if source.nbytes else []


def fill_pattern(node: Node) -> int | None:
    """The 32-bit word that fills a fusion's one result, if one does."""
    if node.op is not Op.FUSION or node.operands or len(results := node.attrs["calls"].results) > 1:
        return None
    if (value := splat_value(results[0])) is None:
        return None
    data = value.tobytes()
    if not any(data):
        return 0
    return int.from_bytes(data, "little") if len(data) == 4 else None
