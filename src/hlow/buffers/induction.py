"""Induction variables of a fused counted loop, and the windows that they move through its state.

In LLVM: ScalarEvolution, for affine recurrences.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Mapping, Sequence

from hlow.analysis.arrays import HloValue, steps_of, stored_value
from hlow.analysis.heroes import hero_of
from hlow.ir import Computation, DType, Node, Op
from hlow.ir.cached import cached
from hlow.ir.records import NamedTuple

_LARGEST = 1 << 61  # so that a stride fits in 64 bits
_ORDERS = {"LT": operator.lt, "LE": operator.le, "GT": operator.gt, "GE": operator.ge}
_FOLLOWED = frozenset({Op.CONSTANT, Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.CONVERT, Op.COMPARE, Op.SELECT})


class Progression(NamedTuple):
    """An integer that is `first` on the first trip, and gains `stride` on each. It never wraps."""

    first: int
    stride: int

    def on_trip(self, trip: int) -> int:
        return self.first + self.stride * trip


class Window(NamedTuple):
    """What each trip updates of an array in the state: `size` elements from `start`, along an axis of `length`."""

    start: Progression
    size: int
    length: int
    is_whole_otherwise: bool  # along the other axes
    is_read: bool  # whether the update depends on the array


Values = dict[HloValue, Progression | None]


class Induction:
    def __init__(self, loop: Node) -> None:
        self.loop, self.body, self.trips = loop, loop.attrs["body"], loop.attrs["trip_count"]

    @cached
    def counters(self) -> dict[int, Progression]:
        """By their numbers in the state. Each stride is guessed from the first trip, and then proved by induction."""
        state = enumerate(self.loop.operands[: len(self.body.results)])
        known = {i: Progression(int(x.attrs["value"]), 0) for i, x in state if _is_start(x)}
        following = self._following(known)
        known = {i: Progression(x.first, y.first - x.first) for i, x in known.items() if (y := following[i])}
        while True:
            following = self._following(known)
            proved = {i: x for i, x in known.items() if following[i] == (x.on_trip(1), x.stride)}
            if len(proved) == len(known):
                return known
            known = proved

    def window(self, i: int) -> Window | None:
        """If all that a trip does with this state is to update a window of it, which moves along an axis."""
        before, after = HloValue(self.body.parameters[i]), stored_value(self.body.results[i])
        if after.node.op is not Op.FUSION or self._reads[before] != 1 or self._reads[after] != 1:
            return None
        fusion, operands = after.node.attrs["calls"], list(map(stored_value, after.node.operands))
        update = hero_of(fusion)
        if update is None or update.op is not Op.DYNAMIC_UPDATE_SLICE:
            return None
        array, part, *starts = update.operands
        if operands[array.attrs["number"]] != before:
            return None
        values = self._evaluate(fusion, list(map(self._values.get, operands)))
        partial = [d for d, length in enumerate(update.dims) if part.dims[d] < length]
        for d in partial:
            if (start := values.get(stored_value(starts[d]))) and start.stride:
                return Window(start, part.dims[d], update.dims[d], len(partial) == 1, len(fusion.users[array]) > 1)
        return None

    @cached
    def _reads(self) -> Counter[HloValue]:
        steps = [step for step in steps_of(self.body) if step.op is not Op.OPT_BARRIER]
        return Counter(map(stored_value, [*self.body.results, *(x for step in steps for x in step.operands)]))

    @cached
    def _values(self) -> Values:
        return self._in_body(self.counters)

    def _in_body(self, state: Mapping[int, Progression]) -> Values:
        return self._evaluate(self.body, [state.get(i) for i in range(len(self.body.results))])

    def _following(self, state: Mapping[int, Progression]) -> list[Progression | None]:
        values = self._in_body(state)
        return [values.get(stored_value(x)) for x in self.body.results]

    def _evaluate(self, computation: Computation, arguments: Sequence[Progression | None]) -> Values:
        values = dict(zip(map(HloValue, computation.parameters), arguments))
        for node in computation.nodes:
            if node.op is Op.FUSION and any(shape.size == 1 for shape in node.type.leaves()):
                fusion = node.attrs["calls"]
                inner = self._evaluate(fusion, [values.get(stored_value(x)) for x in node.operands])
                values |= {HloValue(node, i): inner.get(stored_value(x)) for i, x in enumerate(fusion.results)}
            elif node.op in _FOLLOWED and _is_whole(node):
                operands = [known for x in node.operands if (known := values.get(stored_value(x)))]
                value = self._apply(node, operands) if len(operands) == len(node.operands) else None
                low, high = max(node.dtype.min, -_LARGEST), min(node.dtype.max, _LARGEST)
                if value and all(low <= value.on_trip(t) <= high for t in (0, self.trips - 1)):
                    values[HloValue(node)] = value
        return values

    def _apply(self, node: Node, operands: Sequence[Progression]) -> Progression | None:
        match node.op, operands:
            case Op.CONSTANT, []:
                return Progression(int(node.attrs["value"]), 0)
            case Op.CONVERT, [x]:
                return x
            case Op.ADD, [x, y]:
                return Progression(x.first + y.first, x.stride + y.stride)
            case Op.SUBTRACT, [x, y]:
                return Progression(x.first - y.first, x.stride - y.stride)
            case Op.MULTIPLY, [x, (factor, 0)]:
                return Progression(x.first * factor, x.stride * factor)
            case Op.SELECT, [(which, 0), x, y]:
                return x if which else y
            case Op.COMPARE, [x, y] if order := _ORDERS.get(node.attrs["direction"]):
                first, last = (order(x.on_trip(t), y.on_trip(t)) for t in (0, self.trips - 1))
                return Progression(int(first), 0) if first == last else None
        return None


def _is_start(node: Node) -> bool:
    return node.op is Op.CONSTANT and not node.dims and node.dtype.is_integer


def _is_whole(node: Node) -> bool:
    """Whether it is one whole number."""
    return not node.dims and (node.dtype.is_integer or node.dtype is DType.PRED)
