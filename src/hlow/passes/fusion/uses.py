"""How a kernel wants an element of a value, and what that means for the elements of the value's operands."""

from __future__ import annotations

import math

from hlow.analysis.matmuls import minor_axis
from hlow.indexing import maps
from hlow.ir import Node, Op
from hlow.ir.records import NamedTuple

TRUNK = object()  # the arm that is outside every choice


class Use(NamedTuple):
    evaluations: float
    depth: int
    arms: frozenset[object] = frozenset([TRUNK])  # of the choices that want it, which cannot share its code
    through: Op | None = None  # the nearest op on the way to it that changes the index
    is_gathered: bool = False  # an element at a time, so that each load behind it is a gather too

    def joined(self, other: Use) -> Use:
        evaluations, depth = max(self.evaluations, other.evaluations), max(self.depth, other.depth)
        is_gathered = self.is_gathered or other.is_gathered
        return Use(evaluations, depth, self.arms | other.arms, self.through or other.through, is_gathered)

    def passed_on(self, node: Node, read: maps.Choice, *, is_one_of_several: bool) -> Use:
        """The use of an element that an instruction reads, given this use of the instruction. It is not elementwise."""
        branches = node.op in maps.CHOICES and is_one_of_several and not read.is_fixed
        arms = frozenset([object() for _ in self.arms]) if branches else self.arms
        through = self.through if node.op is Op.RESHAPE else node.op
        is_gathered = self.is_gathered or _gathers_elements(node, read.operand)
        return Use(_evaluations(node, read, self), self.depth + 1, arms, through, is_gathered)


def _gathers_elements(node: Node, operand: Node) -> bool:
    if node.op is not Op.GATHER or operand is not node.operands[0]:
        return False
    minor = minor_axis(operand.dims)
    return minor in node.attrs["start_index_map"] and bool(node.attrs["slice_sizes"][minor] == 1)


def _evaluations(node: Node, read: maps.Choice, use: Use) -> float:
    """How many times an operand's element is computed, if the node's is computed so many times."""
    operand = read.operand
    if read.is_fixed:
        return 1  # it is hoisted out of every loop
    if node.op in maps.REDUCTIONS:
        return use.evaluations * math.prod(maps.reduced_sizes(node))
    is_part = node.op in maps.CHOICES and operand.shape.size < node.shape.size
    if is_part or (node.op is Op.GATHER and operand is node.operands[1]):
        return use.evaluations * operand.shape.size / node.shape.size
    return use.evaluations
