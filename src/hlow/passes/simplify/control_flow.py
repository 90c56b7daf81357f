"""The while-loop simplifier and the conditional simplifier: less state, LICM, trip counts and unrolling.

In XLA: WhileLoopSimplifier, WhileLoopTripCountAnnotator and ConditionalSimplifier. They need to know which results are
used, so they are a pass and not rules.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence

from hlow.analysis.splats import splat_value
from hlow.indexing.rounding import ceil_div
from hlow.ir import AnyShape, Computation, DType, Node, Op, build, make
from hlow.ir.graph import post_order
from hlow.ir.records import NamedTuple
from hlow.ir.rewrite import Rewriter, map_callees
from hlow.passes.simplify.licm import hoistable

MOST_ROUNDS = 8  # of changes to one computation, or to one loop in it; few programs need more than three
_MOST_UNROLLED_TRIPS = 8
_MOST_UNROLLED_NODES = 800


class Edit(NamedTuple):
    """A callee on new parameters."""

    parameters: Sequence[Node]
    known: Mapping[Node, Node]  # what its old parameters become, and any other nodes
    root: Node  # made of its old nodes


def is_control(node: Node) -> bool:
    return node.op is Op.LOOP or node.op is Op.SWITCH


class ControlFlow:
    """Settles the loops and switches of a computation that is being rewritten. `edited` simplifies a callee."""

    def __init__(self, rewriter: Rewriter, edited: Callable[[Computation, Edit | None], Computation]) -> None:
        self.rewriter, self.edited = rewriter, edited
        self.used: dict[Node, set[int]] = {}  # the results of each old node
        self.kept: dict[Node, set[int]] = {}  # the new nodes that need no more change while those results are used
        self.effects: dict[Node, list[Node]] = {}  # for each old node, those that make its side effects now

    def find_uses(self, nodes: Sequence[Node], root: Node, *, may_merge: bool) -> None:
        """CSE `may_merge` two of one type, if they are trimmed alike. Each then keeps the results that either uses."""
        used, of_type = _used_results(nodes, root), defaultdict[AnyShape, set[int]](set)
        for node in filter(is_control, nodes):
            self.used[node] = of_type[node.type] if may_merge else set()
            self.used[node] |= used[node]

    def settle(self, nodes: Sequence[Node]) -> None:
        for old in nodes:
            effects: list[Node] = []
            new = self._simplified(old.with_operands_from(self.rewriter.settled), self.used[old], effects, MOST_ROUNDS)
            self.effects[old] = [self.rewriter.final(x) for x in effects]
            self.rewriter.settled[old] = self.rewriter.final(new)

    def effects_of(self, old: Node) -> list[Node]:
        return self.effects[old] if old in self.effects else [self.rewriter.settled[old]]

    def is_final(self, new: Computation) -> bool:
        """Not if a loop or switch came in with an inlined callee, or has lost a use that it was doing work for."""
        nodes = list(filter(is_control, new.callers))
        used = _used_results(new.nodes, new.root) if nodes else {}
        return all(x in self.kept and (self.kept[x] == used[x] or _needs_all_state(x, used[x])) for x in nodes)

    def _simplified(self, node: Node, used: set[int], effects: list[Node], rounds: int) -> Node:
        """`node`, whose operands have settled, or a tuple in its place."""
        change = None
        if rounds:
            change = self._switch(node, used, effects) if node.op is Op.SWITCH else self._loop(node, used, effects)
        if change is None:
            if rounds and not _has_simplified_callees(node):
                node = map_callees(node, lambda callee: self.edited(callee, None))
                return self._simplified(node, used, effects, rounds - 1)
            node = self.rewriter.final(node)
            self.kept[node] = used
            effects += [node] if node.has_effects else []
            return node
        results = change.results
        if change.node:
            change.node.origin = node.origin
            still_used = {j for j, i in enumerate(change.numbers) if i in used}
            new = self._simplified(change.node, still_used, effects, rounds - 1)
            results |= zip(change.numbers, build.elements(new))
        return build.tuple_of(results.get(i) or build.full(shape, 0) for i, shape in enumerate(node.type.leaves()))

    def _switch(self, node: Node, used: set[int], effects: list[Node]) -> _Change | None:
        """Inline the branch of a known choice; else pass only what is read, and return only what is `used`."""
        (which, *operands), branches = node.operands, node.attrs["branch_computations"]
        if which.op is Op.CONSTANT or len(branches) == 1:
            choice = int(which.attrs["value"]) if len(branches) > 1 else 0
            taken = branches[choice if 0 <= choice < len(branches) else -1]
            return _Change(dict(enumerate(_inlined(taken, operands, effects))))
        live = sorted(used)
        read = {x for branch in branches for x in post_order([*branch.effects, *(branch.results[i] for i in live)])}
        needed = [x for i, x in enumerate(operands) if any(branch.parameters[i] in read for branch in branches)]
        passed = _without_splats(needed)
        if passed == operands and len(live) == len(branches[0].results):
            return None
        new = [self._on(passed, x, dict(zip(x.parameters, operands)), _some_results(x, live)) for x in branches]
        return _Change({}, make(Op.SWITCH, which, *passed, branch_computations=new), live)

    def _loop(self, node: Node, used: set[int], effects: list[Node]) -> _Change | None:
        """Unroll a brief loop; else keep as state only what changes and is needed, and hoist its invariants."""
        operands, condition, body = node.operands, node.attrs["condition"], node.attrs["body"]
        trips = node.attrs["trip_count"] if node.attrs["trip_count"] >= 0 else _trip_count(node)
        can_judge = _has_simplified_callees(node)  # what its work really costs
        if trips in (0, 1) or (can_judge and _should_unroll(body, trips)):
            state = list(operands[: len(body.results)])
            for _ in range(trips):
                state = _inlined(body, [*state, *operands[len(state) :]], effects)
            return _Change(dict(enumerate(state)))

        changing = {i for i, result in enumerate(body.results) if not _keeps(result, body.parameters[i], operands[i])}
        unchanged = [i for i in range(len(operands)) if i not in changing]
        outside = {callee.parameters[i]: operands[i] for callee in (body, condition) for i in unchanged}
        hoisted = [x for callee in (body, condition) if can_judge for x in hoistable(callee, outside)]
        needed = _needed(condition, body, used & changing, changing, set(hoisted))
        numbers = [i for i in range(len(operands)) if body.parameters[i] in needed or condition.parameters[i] in needed]
        hoisted = [x for x in hoisted if x in needed]
        copies = dict(outside)
        for x in post_order(hoisted, outside):
            copies[x] = x.with_operands_from(copies)
        outside |= {x: self.rewriter.final(copies[x]) for x in hoisted}

        carried = [i for i in numbers if i in changing]
        state = [operands[i] for i in carried]
        invariants = _without_splats(
            [*(operands[i] for i in numbers if i not in changing), *(outside[x] for x in hoisted)]
        )
        if not hoisted and len(state) == len(body.results) and (*state, *invariants) == operands:
            if trips == node.attrs["trip_count"]:
                return None
            return _Change({}, node.with_attrs(trip_count=trips), carried)
        condition = self._on(invariants, condition, outside, condition.root, carried)
        body = self._on(invariants, body, outside, _some_results(body, carried), carried)
        new = make(Op.LOOP, *state, *invariants, condition=condition, body=body, trip_count=trips)
        return _Change({i: operands[i] for i in unchanged}, new, carried)

    def _on(
        self,
        passed: list[Node],
        callee: Computation,
        outside: Mapping[Node, Node],
        root: Node,
        state: Sequence[int] = (),
    ) -> Computation:
        """`callee`, taking its parameters numbered `state` and then the `passed` arrays.

        `outside` has what some of its nodes are equal to. If needed, such an array is either passed or a splat.
        """
        carried = [callee.parameters[i] for i in state]
        parameters = build.parameters_like(carried + passed)
        inside = dict(zip(passed, parameters[len(state) :]))
        known = {x: inside.get(y, y) for x, y in outside.items() if y in inside or _is_splat(y)}
        return self.edited(callee, Edit(parameters, known | dict(zip(carried, parameters)), root))


class _Change(NamedTuple):
    """What becomes of a loop or a switch. A result that nothing uses may be missing."""

    results: dict[int, Node]
    node: Node | None = None  # a new one, which makes the others
    numbers: Sequence[int] = ()  # of those others


def _used_results(nodes: Sequence[Node], root: Node) -> dict[Node, set[int]]:
    used: dict[Node, set[int]] = defaultdict(set)
    for node in (*nodes, *build.elements(root)):
        if node.op is Op.GET_TUPLE_ELEMENT:
            used[node.operands[0]].add(node.attrs["index"])
    return used


def _has_simplified_callees(node: Node) -> bool:
    return all(callee.is_simplified for callee in node.callees)


def _is_splat(node: Node) -> bool:
    return splat_value(node) is not None


def _without_splats(arrays: Sequence[Node]) -> list[Node]:
    """And without repeats."""
    return [x for x in dict.fromkeys(arrays) if not _is_splat(x)]


def _some_results(callee: Computation, numbers: Sequence[int]) -> Node:
    return build.tuple_of([callee.results[i] for i in numbers])


def _inlined(callee: Computation, arguments: Sequence[Node], effects: list[Node]) -> list[Node]:
    new = build.substitute(callee, dict(zip(callee.parameters, arguments)))
    effects += [new[x] for x in callee.effects]
    return [new[x] for x in callee.results]


def _keeps(result: Node, parameter: Node, initial: Node) -> bool:
    """Whether a piece of state always has its initial value."""
    if result is parameter:
        return True
    return _is_splat(result) and _is_splat(initial) and splat_value(result).tobytes() == splat_value(initial).tobytes()


def _needed(
    condition: Computation, body: Computation, used: set[int], changing: Container[int], hoisted: Container[Node] = ()
) -> set[Node]:
    """The nodes that the used results, the condition and the side effects depend on, over any number of trips."""
    pending = [condition.root, *condition.effects, *body.effects, *(body.parameters[i] for i in used)]
    needed = set(pending)
    while pending:
        node = pending.pop()
        sources = () if node in hoisted else node.operands
        if node.op is Op.PARAMETER and node.attrs["number"] in changing:
            sources = (body.results[node.attrs["number"]],)
        for source in sources:
            if source not in needed:
                needed.add(source)
                pending.append(source)
    return needed


def _needs_all_state(node: Node, used: set[int]) -> bool:
    """Whether it is a loop that these uses leave nothing to drop from."""
    if node.op is not Op.LOOP:
        return False
    condition, body = node.callees
    state = range(len(body.results))
    needed = _needed(condition, body, used, state)
    return all(body.parameters[i] in needed or condition.parameters[i] in needed for i in state)


def _trip_count(node: Node) -> int:
    """The trip count, for an induction variable that goes up by a constant between constants; else -1."""
    condition, body = node.attrs["condition"], node.attrs["body"]
    match condition.root:
        case Node(Op.COMPARE, [Node(Op.PARAMETER, _, {"number": i}), Node(Op.CONSTANT) as limit], {"direction": "LT"}):
            if condition.effects or i >= len(body.results) or node.operands[i].op is not Op.CONSTANT:
                return -1
            match body.results[i]:
                case Node(Op.ADD, [x, Node(Op.CONSTANT) as step]) if x is body.parameters[i] and x.dtype.is_integer:
                    first, last, by = (int(c.attrs["value"]) for c in (node.operands[i], limit, step))
                    if by > 0 and last - 1 + by <= min(x.dtype.max, DType.S64.max):
                        return min(max(0, ceil_div(last - first, by)), DType.S64.max)
    return -1


def _should_unroll(body: Computation, trips: int) -> bool:
    """A few rounds of elementwise work, such as a hash function's, fuse into one kernel when written out."""
    if not 1 < trips <= _MOST_UNROLLED_TRIPS or trips * len(body.nodes) > _MOST_UNROLLED_NODES:
        return False
    light = (Op.PARAMETER, Op.CONSTANT, Op.TUPLE, Op.BROADCAST, Op.RESHAPE, Op.SLICE, Op.DYNAMIC_SLICE)
    return all(node.op in light or (node.op.elementwise and node.op.row.cost <= 2) for node in body.nodes)
