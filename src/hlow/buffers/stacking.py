"""Loop state whose initial value nobody sees, such as the zeros that a scan's stacked results start as.

That holds when the body only writes a window of the array, at a start that is affine in a counter, and the windows of
all the trips cover it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hlow.analysis.arrays import HloValue, steps_of, stored_value
from hlow.analysis.heroes import hero_of
from hlow.ir import Computation, Node, Op

_LEAST_BYTES = 1024  # a smaller fill takes less time than this proof


class _Affine(NamedTuple):
    """The integer `scale * state[counter] + offset`, before it wraps. A constant has no counter."""

    counter: int | None
    scale: int
    offset: int


def stacked_state(loop: Node) -> set[int]:
    """The numbers of the state arrays that start as a fill, of which the loop overwrites all and reads nothing."""
    body = loop.attrs["body"]
    fills = [i for i, x in enumerate(loop.operands[: len(body.results)]) if _is_large_fill(x)]
    if not fills or loop.attrs["trip_count"] <= 0:
        return set()
    steps = [step for step in steps_of(body) if step.op is not Op.OPT_BARRIER]
    reads = Counter(map(stored_value, [*body.results, *(x for step in steps for x in step.operands)]))
    affine = _affine_values(body, [_Affine(i, 1, 0) for i in range(len(body.results))])

    def is_stacked(i: int) -> bool:
        before, after = HloValue(body.parameters[i]), stored_value(body.results[i])
        if after.node.op is not Op.FUSION or reads[before] != 1 or reads[after] != 1:
            return False
        fusion, operands = after.node.attrs["calls"], list(map(stored_value, after.node.operands))
        update = hero_of(fusion)
        if update is None or update.op is not Op.DYNAMIC_UPDATE_SLICE or len(fusion.users[update.operands[0]]) != 1:
            return False
        inner = _affine_values(fusion, [affine.get(x) for x in operands])
        starts = [_progress(inner.get(stored_value(x)), loop, affine) for x in update.operands[2:]]
        is_ours = operands[update.operands[0].attrs["number"]] == before
        return is_ours and _covers(update, starts, loop.attrs["trip_count"])

    return set(filter(is_stacked, fills))


def _is_large_fill(x: Node) -> bool:
    source = stored_value(x).node
    return source.op is Op.FUSION and not source.operands and x.shape.nbytes >= _LEAST_BYTES


def _affine_values(computation: Computation, arguments: Sequence[_Affine | None]) -> dict[HloValue, _Affine | None]:
    """The scalars that are affine in one counter."""
    affine = dict(zip(map(HloValue, computation.parameters), arguments))
    for node in computation.nodes:
        if node.op is Op.FUSION and any(not shape.rank for shape in node.type.leaves()):
            fusion = node.attrs["calls"]
            inner = _affine_values(fusion, [affine.get(stored_value(x)) for x in node.operands])
            affine |= {HloValue(node, i): inner.get(stored_value(x)) for i, x in enumerate(fusion.results)}
        elif node.op in (Op.CONSTANT, Op.ADD, Op.SUBTRACT) and not node.dims and node.dtype.is_integer:
            affine[HloValue(node)] = _affine_of(node, *[affine.get(stored_value(x)) for x in node.operands])
    return affine


def _affine_of(node: Node, x: _Affine | None = None, y: _Affine | None = None) -> _Affine | None:
    if node.op is Op.CONSTANT:
        return _Affine(None, 0, int(node.attrs["value"]))
    if x is None or y is None or len(counters := {x.counter, y.counter} - {None}) > 1:
        return None
    sign = 1 if node.op is Op.ADD else -1
    return _Affine(next(iter(counters), None), x.scale + sign * y.scale, x.offset + sign * y.offset)


def _progress(value: _Affine | None, loop: Node, affine: dict[HloValue, _Affine | None]) -> tuple[int, int] | None:
    """What a value is on the first trip, and how much each trip adds."""
    if value is None or value.counter is None:
        return None
    initial = loop.operands[value.counter]
    following = affine.get(stored_value(loop.attrs["body"].results[value.counter]))
    if initial.op is not Op.CONSTANT or following is None or (following.counter, following.scale) != (value.counter, 1):
        return None
    return value.scale * int(initial.attrs["value"].item()) + value.offset, value.scale * following.offset


def _covers(update: Node, starts: Sequence[tuple[int, int] | None], trips: int) -> bool:
    window = update.operands[1].dims
    partial = [d for d, size in enumerate(update.dims) if window[d] < size]
    if len(partial) != 1 or (start := starts[partial[0]]) is None:
        return False
    (axis,), (first, stride) = partial, start
    low, high = sorted((first, first + stride * (trips - 1)))
    reaches_the_end = update.dims[axis] - window[axis] <= high <= update.operands[2].dtype.max
    return low == 0 and reaches_the_end and abs(stride) <= window[axis]
