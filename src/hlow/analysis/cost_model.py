"""Fusion's cost model: work duplicated against bytes moved. The unit is one cheap op on one element."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection

from hlow.analysis.heroes import is_long_reduction
from hlow.indexing import maps
from hlow.ir import Computation, Node, Op, Shape

FUSIBLE = {op for op in Op if op.elementwise} | maps.MOVES | maps.CHOICES | maps.REDUCTIONS | {Op.IOTA}
FREE = (maps.MOVES - {Op.GATHER}) | {Op.IOTA}
UNKNOWN_TRIPS = 32  # a guess for a loop that is not counted

_KERNEL_COST = 160  # of having one more kernel, in time to compile it as much as to run it
_LEAST_ELEMENTS = 8  # fewer cost as much, since they still take an instruction
_MOST_SOURCES = 8
_USUAL_LOADS = 3  # that an estimate counts: as many as wrapping a negative index takes
_CHEAP_IN_SCALARS = 8
_FEW_COPIES = 4  # of an instruction's code, which are allowed whatever it costs
_NARROW_FLOAT_CODE = 4  # times an op's own code, since its operands are widened and its result is rounded
_MOST_IN_PIECES = 1000  # the cost of the code that a kernel's pieces all repeat, when they are more than a few


def size_of(node: Node) -> int:
    return node.type.size if isinstance(node.type, Shape) else next(node.type.leaves()).size


def allows_pieces(count: int, common_cost: int) -> bool:
    """Whether a loop may be cut into a piece for each part of a concatenation, each with a copy of the common code."""
    return count <= _FEW_COPIES or count * common_cost <= _MOST_IN_PIECES


class CostModel:
    """For each value, an estimate of making one element, with the operands that will probably fuse into it."""

    def __init__(self, computation: Computation) -> None:
        self.users = computation.users
        self.per_element: dict[Node, float] = {}
        self.sources: dict[Node, frozenset[Node]] = {}  # a few of the large stored arrays that it reads
        for node in computation.nodes:
            if node.op in FUSIBLE:
                self._estimate(node)

    def _estimate(self, node: Node) -> None:
        size = size_of(node)
        reduced = math.prod(maps.reduced_sizes(node)) if node.op in maps.REDUCTIONS else 1
        cost: float = reduced if node.op in maps.REDUCTIONS else node.op.row.cost
        sources: set[Node] = set()
        for x in dict.fromkeys(node.operands):
            share = min(x.shape.size / size, reduced)
            if x in self.per_element and (
                x.op in FREE or node.op in maps.CHOICES or (share >= 1 and self._is_private(x))
            ):
                cost += self.per_element[x] * share
                sources |= self.sources[x]
            else:
                cost += x.dtype.itemsize * share
                if x.shape.size >= size:
                    sources.add(x)
        self.per_element[node] = cost
        self.sources[node] = frozenset(sources) if len(sources) <= _MOST_SOURCES else frozenset([node])

    def _is_private(self, node: Node) -> bool:
        users = self.users[node]  # a node's uses of one value are listed together
        return users[0] is users[-1] and not is_long_reduction(node)

    def allows_copies(self, node: Node, count: int) -> bool:
        """Whether to write a value's code so many times, however seldom each copy runs."""
        if count <= _FEW_COPIES:
            return True
        is_narrow = any(shape.dtype.is_narrow_float for shape in node.type.leaves())
        code = self.per_element[node] * (_NARROW_FLOAT_CODE if is_narrow else 1)
        return count * code <= _KERNEL_COST

    def is_worth_vectorising(self, node: Node) -> bool:
        """Whether a value takes so much arithmetic that a vector loop of its own repays storing it."""
        arithmetic = self.per_element.get(node, 0) - _USUAL_LOADS * node.dtype.itemsize
        is_costly = arithmetic > _CHEAP_IN_SCALARS or self._has_long_formula(node)
        return is_costly and node.op is not Op.BROADCAST and size_of(node) > _KERNEL_COST

    def _has_long_formula(self, node: Node) -> bool:
        """By the ops that only it needs. An estimate misses those behind a value that the formula uses twice."""
        cost, pending, uses = 0, [node], Counter[Node]()
        while pending and cost <= _CHEAP_IN_SCALARS:
            if (x := pending.pop()).op.elementwise or x.op in (Op.RESHAPE, Op.TRANSPOSE):
                cost += x.op.row.cost * (_NARROW_FLOAT_CODE if x.dtype.is_narrow_float else 1) * x.op.elementwise
                uses.update(x.operands)
                pending += [each for each in dict.fromkeys(x.operands) if uses[each] == len(self.users[each])]
        return cost > _CHEAP_IN_SCALARS

    def prefers_duplicating(self, node: Node, evaluations: Collection[float], kernels: int) -> bool:
        """Whether to compute a value at each of its uses, which take so many of its elements, rather than store it."""
        size, cost = max(size_of(node), _LEAST_ELEMENTS), self.per_element[node]
        total = sum([max(count, _LEAST_ELEMENTS) for count in evaluations])
        if total <= size:
            return True
        itemsize = sum(shape.dtype.itemsize for shape in node.type.leaves())
        traffic = itemsize * (size + min(total, size * kernels))
        return total * cost <= size * cost + traffic + total + _KERNEL_COST
