"""The arrays of a fused computation, seen through views: the reshapes and tuples that only rename them."""

from __future__ import annotations

from hlow.ir import Computation, Node, Op, Shape, TupleShape
from hlow.ir.records import NamedTuple
from hlow.ir.subgraphs import VIEWS

_NOT_STEPS = frozenset({Op.PARAMETER, Op.CONSTANT, Op.TUPLE, *VIEWS})


class HloValue(NamedTuple):
    """One result of an instruction, as in XLA's HloDataflowAnalysis."""

    node: Node
    number: int = 0

    @property
    def shape(self) -> Shape:
        shape = self.node.type.elements[self.number] if isinstance(self.node.type, TupleShape) else self.node.type
        assert isinstance(shape, Shape)
        return shape


def value_of(node: Node) -> HloValue:
    while node.op is Op.RESHAPE:
        node = node.operands[0]
    return HloValue(node.operands[0], node.attrs["index"]) if node.op is Op.GET_TUPLE_ELEMENT else HloValue(node)


def stored_value(node: Node) -> HloValue:
    """The value whose memory a node reads. A barrier orders steps, but passes its arrays on where they lie."""
    value = value_of(node)
    while value.node.op is Op.OPT_BARRIER:
        value = value_of(value.node.operands[0].operands[value.number])
    return value


def results_of(step: Node) -> list[HloValue]:
    return [HloValue(step, i) for i in range(len(step.type.elements) if isinstance(step.type, TupleShape) else 1)]


def readers_of(computation: Computation) -> dict[Node, list[tuple[Node, int]]]:
    """For each instruction, those that read its results through any views, and as which operand. The root reads too."""
    readers: dict[Node, list[tuple[Node, int]]] = {node: [] for node in computation.nodes}
    for node in computation.nodes:
        if node.op not in VIEWS or node is computation.root:
            for i, x in enumerate(node.operands):
                readers[value_of(x).node].append((node, i))
    return readers


def steps_of(computation: Computation) -> list[Node]:
    """The instructions that take a place in a schedule."""
    return [node for node in computation.nodes if node.op not in _NOT_STEPS]
