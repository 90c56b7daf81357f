"""Loop state that is only written, a window on each trip, as a scan's stacked results are.

If the windows cover the array, nobody sees its initial value. If they never meet, and the loop carries nothing else but
counters, its trips are independent: those of `lax.map`, and those over an ensemble's tiles.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlow.analysis.arrays import stored_value
from hlow.buffers.induction import Induction, Window
from hlow.buffers.thunks import Call, Counter, IndependentTrips, Slice, Switch, Thunk, sequences_in, slices_of, walk
from hlow.ir import Node, Op

_LEAST_BYTES = 1024  # a smaller fill takes less time than this proof


def stacked_state(loop: Node) -> set[int]:
    """The numbers of the state arrays that start as a fill, of which the loop overwrites all and reads nothing."""
    induction = Induction(loop)
    fills = [i for i, x in enumerate(loop.operands[: len(induction.body.results)]) if _is_large_fill(x)]
    return {i for i in fills if induction.trips > 0 and _covers(induction.window(i), induction.trips)}


def independent_trips(
    loop: Node, state: Sequence[Slice], invariants: Sequence[Slice], body: Sequence[Thunk]
) -> IndependentTrips | None:
    induction = Induction(loop)
    arrays = [i for i, x in enumerate(induction.body.results) if x.dims]
    if induction.trips < 2 or not all(_are_apart(induction.window(i), induction.trips) for i in arrays):
        return None
    if len(arrays) + len(induction.counters) < len(state):
        return None
    may_repeat = not any(window and window.is_read for window in map(induction.window, arrays))
    if any(isinstance(x, Call) for x in walk(body)) and not (may_repeat and _calls_rarely(body)):
        return None
    # An update that is in place reads only what it writes. Any other is preceded or followed by a copy.
    written = {state[i] for i in arrays}
    if sum(not written.isdisjoint(slices_of(thunk)) for thunk in walk(body)) != len(written):
        return None
    counters = [Counter(state[i], loop.operands[i].dtype, *x) for i, x in induction.counters.items()]
    return IndependentTrips(counters, frozenset([*written, *invariants]))


def _calls_rarely(thunks: Sequence[Thunk], *, in_branch: bool = False) -> bool:
    """Whether every call is of the host, and in a branch, as the report of an error is."""
    for thunk in thunks:
        if isinstance(thunk, Call) and not (in_branch and thunk.node.op is Op.HOST_CALL):
            return False
        is_inside = in_branch or isinstance(thunk, Switch)
        if not all(_calls_rarely(each, in_branch=is_inside) for each in sequences_in(thunk)):
            return False
    return True


def _is_large_fill(x: Node) -> bool:
    source = stored_value(x).node
    return source.op is Op.FUSION and not source.operands and x.shape.nbytes >= _LEAST_BYTES


def _covers(window: Window | None, trips: int) -> bool:
    if window is None or window.is_read or not window.is_whole_otherwise:
        return False
    low, high = sorted((window.start.first, window.start.on_trip(trips - 1)))
    return low == 0 and high >= window.length - window.size and abs(window.start.stride) <= window.size


def _are_apart(window: Window | None, trips: int) -> bool:
    """A start that is out of bounds would be clamped, onto another trip's."""
    if window is None:
        return False
    low, high = sorted((window.start.first, window.start.on_trip(trips - 1)))
    return low >= 0 and high <= window.length - window.size and abs(window.start.stride) >= window.size
