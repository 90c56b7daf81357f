"""Recognising a comparator that only compares keys, so that a device can sort by their bits."""

from __future__ import annotations

from typing import Any

from hlow.analysis.reducers import is_elementwise
from hlow.ir import Computation, Node, Op, build
from hlow.ir.records import NamedTuple

_LEFT, _RIGHT = frozenset({0}), frozenset({1})


class Key(NamedTuple):
    """`function` takes an element of each operand. Its results are ordered as by a compare of type TOTALORDER."""

    function: Computation
    is_descending: bool


def sort_keys(comparator: Computation) -> list[Key] | None:
    """The keys that a comparator orders by, most significant first, if it has this form:

        f(a) < f(b)  or  f(a) == f(b) and (g(a) < g(b)  or  ...)

    Any `<` may be `>`. A plain comparison of floats counts, though it is no order where they are NaN: the result
    of sorting those is unspecified.
    """
    if not is_elementwise(comparator):
        return None
    sides, strict, rest = _Sides(comparator), [], comparator.root
    while (parts := sides.tie_break(rest)) is not None:
        strict.append(parts[0])
        rest = parts[1]
    return [_key(comparator, sides, node) for node in (*strict, rest)] if sides.is_strict(rest) else None


class _Sides:
    """Which of the two compared elements each node depends on, and a number for what it computes from them."""

    def __init__(self, comparator: Computation) -> None:
        self.read: dict[Node, frozenset[int]] = {}
        self.form: dict[Node, int] = {}
        forms: dict[tuple[Any, ...], int] = {}
        for i, parameter in enumerate(comparator.parameters):
            self.read[parameter], self.form[parameter] = frozenset({i % 2}), -1 - i // 2
        for node in comparator.nodes[len(comparator.parameters) :]:
            self.read[node] = frozenset().union(*[self.read[x] for x in node.operands])
            form = node.op, node.type, node.attrs_key, *[self.form[x] for x in node.operands]
            self.form[node] = forms.setdefault(form, len(forms))

    def compared(self, node: Node, *directions: str) -> tuple[int, str] | None:
        """What a node compares and how, if that is one function of each element."""
        if node.op is not Op.COMPARE or node.attrs["direction"] not in directions:
            return None
        x, y = node.operands
        is_mirrored = self.form[x] == self.form[y] and {self.read[x], self.read[y]} == {_LEFT, _RIGHT}
        return (self.form[x], node.attrs["type"]) if is_mirrored else None

    def is_strict(self, node: Node) -> bool:
        return self.compared(node, "LT", "GT") is not None

    def tie_break(self, node: Node) -> tuple[Node, Node] | None:
        """The first and last parts of `less or (equal and rest)`."""
        for less, tie in _either_way(node, Op.OR):
            for equal, rest in _either_way(tie, Op.AND):
                if self.is_strict(less) and self.compared(equal, "EQ") == self.compared(less, "LT", "GT"):
                    return less, rest
        return None


def _either_way(node: Node, op: Op) -> list[tuple[Node, ...]]:
    return [node.operands, node.operands[::-1]] if node.op is op else []


def _key(comparator: Computation, sides: _Sides, comparison: Node) -> Key:
    is_swapped = sides.read[comparison.operands[0]] == _RIGHT
    left, lefts = comparison.operands[is_swapped], comparator.parameters[::2]
    alone = Computation("key", lefts, left)

    def function(*elements: Node) -> Node:
        key = build.inline(alone, elements)
        tells_zeros_apart = not key.dtype.is_float or comparison.attrs["type"] == "TOTALORDER"
        return key if tells_zeros_apart else build.select(key.eq(0), 0, key)

    is_descending = (comparison.attrs["direction"] == "GT") != is_swapped
    return Key(build.trace("key", [x.type for x in lefts], function), is_descending)
