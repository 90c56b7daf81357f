"""A program's collectives: how much each moves, the line that caused it, and why the partitioner made it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hlow.decompositions.collectives import COLLECTIVES
from hlow.ir import Computation, Module, Node, Op, Origin, Partitioning
from hlow.passes.normalise import normalise
from hlow.passes.sharding.replica_groups import device_groups
from hlow.tools.inspection.steps import line_of, sources_of


class Communication(NamedTuple):
    op: str
    result: str
    devices: int  # in a group
    bytes: int  # that a device receives, at most
    within: list[str]  # the loops and branches around it, outermost first
    lines: list[int]  # of the program's text
    sources: list[str]  # in the code that made the program
    reason: str  # empty if the program itself has it


def communication_in(module: Module, partitioning: Partitioning) -> list[Communication]:
    return list(_found_in(normalise(module.entry), partitioning, []))


def _found_in(computation: Computation, partitioning: Partitioning, within: list[str]) -> Iterator[Communication]:
    for node in computation.nodes:
        if node.op in COLLECTIVES:
            origin, count = node.origin or Origin(), max(map(len, device_groups(node, partitioning)), default=1)
            lines = [line_of(origin.span)] if origin.span else []
            described = node.op.text, str(node.type), count, _received(node, count)
            yield Communication(*described, within, lines, sources_of([origin]), origin.why_moved)
        elif node.op in (Op.LOOP, Op.SWITCH):
            for callee in node.callees:
                yield from _found_in(callee, partitioning, [*within, node.op.text])


def _received(node: Node, count: int) -> int:
    """An all-reduce counts as a reduce-scatter and an all-gather."""
    given = sum(x.shape.nbytes for x in node.operands)
    if node.op in (Op.COLLECTIVE_PERMUTE, Op.COLLECTIVE_BROADCAST):
        return given
    if node.op is Op.ALL_GATHER:
        return given * (count - 1)
    return given * (count - 1) * (2 if node.op is Op.ALL_REDUCE else 1) // count
