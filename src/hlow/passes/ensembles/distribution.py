"""Loop distribution: what a counted loop only accumulates moves to a second loop, and the first stacks its terms.

That frees the first loop's trips, or its members, of each other. Every op still runs on the same values in the same
order, so an accumulator is never reassociated.

Before:
    loop { x = f(x); total = total + g(x) }
After:
    loop { x = f(x); terms[i] = g(x) }
    loop { total = total + terms[i] }
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

from hlow.analysis.splats import splat_value
from hlow.ir import Computation, DType, Node, Op, build, make


class Distribution:
    """The `tail` of a loop's body is all that follows from some state, or from the values of `cuts`."""

    def __init__(self, loop: Node, state: Iterable[int] = (), cuts: Collection[Node] = ()) -> None:
        self.loop, self.trips = loop, loop.attrs["trip_count"]
        body = self.body = loop.attrs["body"]
        self.late = {*state, *(i for i, x in enumerate(body.results) if x in cuts)}
        self.tail: set[Node] = set()
        places: dict[Node, list[int]] = defaultdict(list)  # among the results
        for i, x in enumerate(body.results):
            places[x].append(i)
        pending = [*(body.parameters[i] for i in self.late), *(user for x in cuts for user in body.users[x])]
        while pending:
            if (node := pending.pop()) is body.root or node in self.tail:
                continue
            self.tail.add(node)
            carried = places[node]
            self.late.update(carried)
            pending += [*body.users[node], *(body.parameters[i] for i in carried)]
        changing = set(body.parameters[: len(body.results)])
        for node in body.nodes:
            if not changing.isdisjoint(node.operands):
                changing.add(node)
        wanted = {x for node in self.tail for x in node.operands} | {body.results[i] for i in self.late}
        self.terms = [x for x in body.nodes if x in wanted and x not in self.tail and (x in changing or x in cuts)]

    @property
    def nbytes(self) -> int:
        """Of the stacks."""
        return int(self.trips * sum(x.shape.nbytes for x in self.terms))

    def loops(self) -> tuple[Node, dict[int, Node]]:
        """The second loop, and what replaces each of the old one's results."""
        late, early = sorted(self.late), [i for i in range(len(self.body.results)) if i not in self.late]
        empty = [build.full(x.shape.with_dims((self.trips, *x.dims)), 0) for x in self.terms]
        first = build.elements(self._loop(early, empty, is_first=True))
        second = self._loop(late, first[len(early) + 1 :], is_first=False)
        return second, dict(zip(early, first)) | dict(zip(late, build.elements(second)))

    def _loop(self, state: list[int], stacks: list[Node], *, is_first: bool) -> Node:
        """Its operands are some of the old state, a counter, the stacks, and the old invariants."""
        old, count, zero = self.body, len(self.body.results), build.constant(0, DType.S64)
        operands = [*(self.loop.operands[i] for i in state), zero, *stacks, *self.loop.operands[count:]]
        parameters = build.parameters_like(operands)
        trip, *rest = parameters[len(state) :]
        given = dict(zip([old.parameters[i] for i in state], parameters))
        given |= zip(old.parameters[count:], rest[len(stacks) :])
        if not is_first:
            for x, stack in zip(self.terms, rest):
                row = make(Op.DYNAMIC_SLICE, stack, trip, *[zero] * len(x.dims), dynamic_slice_sizes=(1, *x.dims))
                given[x] = build.reshape(row, x.dims)
        new = build.substitute(old, given)
        results = [*(new[old.results[i]] for i in state), trip + 1]
        if is_first:
            for x, stack in zip(self.terms, rest):
                row = build.reshape(new[x], (1, *x.dims))
                results.append(make(Op.DYNAMIC_UPDATE_SLICE, stack, row, trip, *[zero] * len(x.dims)))
        body = Computation(old.name, parameters, build.tuple_of(results))
        condition = Computation("more_trips", parameters, trip < self.trips)
        return make(Op.LOOP, *operands, condition=condition, body=body, trip_count=self.trips, origin=self.loop.origin)


def stack_of(loop: Node, term: Node) -> int | None:
    """The number of the state in which a counted loop stacks a value, over zeros, if it does no more with either."""
    body = loop.attrs["body"]

    def only_user(x: Node) -> Node | None:
        return body.users[x][0] if len(body.users[x]) == 1 else None

    row = only_user(term)
    update = only_user(row) if row and row.op is Op.RESHAPE else None
    if not update or update.op is not Op.DYNAMIC_UPDATE_SLICE or only_user(update) is not body.root:
        return None
    i = body.results.index(update)
    is_own = update.operands[:2] == (body.parameters[i], row) and only_user(body.parameters[i]) is update
    return i if is_own and splat_value(loop.operands[i]) == 0 else None


def carried_state(body: Computation) -> list[int]:
    """The state that makes a trip wait for the one before: all but counters, and arrays that are only written."""

    def is_free(before: Node, after: Node) -> bool:
        match after:
            case Node(Op.ADD, [x, Node(Op.CONSTANT)]) if not x.dims and x.dtype.is_integer:
                return x is before
            case Node(Op.DYNAMIC_UPDATE_SLICE, [x, *_]):
                return x is before and len(body.users[x]) == 1
        return False

    return [i for i, pair in enumerate(zip(body.parameters, body.results)) if not is_free(*pair)]
