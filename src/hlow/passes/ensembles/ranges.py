"""Ranges of a loop's counters: an integer that gains at most so much on each of at most so many trips."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.analysis.splats import splat_value
from hlow.analysis.votes import terms_of
from hlow.ir import Computation, Node, Op
from hlow.ir.records import NamedTuple


class Interval(NamedTuple):
    low: int
    high: int

    def plus(self, other: Interval) -> Interval:
        return Interval(self.low + other.low, self.high + other.high)

    def fits(self, node: Node) -> bool:
        return bool(node.dtype.is_integer and node.dtype.min <= self.low and self.high <= node.dtype.max)


def constant_range(node: Node) -> Interval | None:
    value = splat_value(node) if node.dtype.is_integer else None
    return None if value is None else Interval(int(value), int(value))


def total_gains(loop: Node, operands: Sequence[Node]) -> dict[int, Interval]:
    """How far each counter in the state can get from its initial value, before it wraps."""
    condition, body = loop.callees
    gains = _gains(body)
    limits = [loop.attrs["trip_count"]] if loop.attrs["trip_count"] >= 0 else []
    for term in terms_of(condition.root):
        match term:
            case Node(Op.COMPARE, [Node(Op.PARAMETER, _, {"number": i}), limit], {"direction": "LT"}):
                first, last = constant_range(operands[i]), constant_range(limit)
                if first and last and gains.get(i) == (1, 1):
                    limits.append(max(last.high - first.low, 0))
    if not limits:
        return {}
    return {i: Interval(min(x.low, 0) * min(limits), max(x.high, 0) * min(limits)) for i, x in gains.items()}


def _gains(body: Computation) -> dict[int, Interval]:
    """What one trip adds to each piece of state, where it only adds constants to it."""
    found = {x: (x, Interval(0, 0)) for x in body.parameters if x.dtype.is_integer}  # a parameter, and a distance
    for node in body.nodes:
        match node:
            case Node(Op.ADD, [x, y]) if x in found and (step := constant_range(y)):
                found[node] = found[x][0], found[x][1].plus(step)
            case Node(Op.SELECT, [_, x, y]) if x in found and y in found and found[x][0] is found[y][0]:
                lows, highs = zip(found[x][1], found[y][1])
                found[node] = found[x][0], Interval(min(lows), max(highs))
            case Node(Op.GET_TUPLE_ELEMENT, [Node(Op.LOOP, operands) as loop], {"index": i}) if operands[i] in found:
                if gain := total_gains(loop, operands).get(i):
                    found[node] = found[operands[i]][0], found[operands[i]][1].plus(gain)
    pairs = enumerate(zip(body.parameters, body.results))
    return {i: found[after][1] for i, (before, after) in pairs if after in found and found[after][0] is before}
