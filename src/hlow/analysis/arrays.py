"""The arrays of a fused computation, seen through the reshapes and tuples that only rename them."""

from __future__ import annotations

from typing import NamedTuple

from hlow.ir import Computation, Node, Op, Shape, TupleShape

_NOT_STEPS = frozenset({Op.PARAMETER, Op.CONSTANT, Op.RESHAPE, Op.GET_TUPLE_ELEMENT, Op.TUPLE})


class Value(NamedTuple):
    """One result of an instruction."""

    node: Node
    number: int = 0

    @property
    def shape(self) -> Shape:
        shape = self.node.type.elements[self.number] if isinstance(self.node.type, TupleShape) else self.node.type
        assert isinstance(shape, Shape)
        return shape


def value_of(node: Node) -> Value:
    while node.op is Op.RESHAPE:
        node = node.operands[0]
    return Value(node.operands[0], node.attrs["index"]) if node.op is Op.GET_TUPLE_ELEMENT else Value(node)


def stored_value(node: Node) -> Value:
    """The value whose memory a node reads. A barrier orders steps, but passes its arrays on where they lie."""
    value = value_of(node)
    while value.node.op is Op.OPT_BARRIER:
        value = value_of(value.node.operands[0].operands[value.number])
    return value


def results_of(step: Node) -> list[Value]:
    return [Value(step, i) for i in range(len(step.type.elements) if isinstance(step.type, TupleShape) else 1)]


def steps_of(computation: Computation) -> list[Node]:
    """The instructions that take a place in the order of a run."""
    return [node for node in computation.nodes if node.op not in _NOT_STEPS]
