"""The while-loop simplifier and the conditional simplifier: less state, LICM, trip counts and unrolling.

In XLA: WhileLoopSimplifier, WhileLoopTripCountAnnotator and ConditionalSimplifier. They need to know which results are
used, so they are a pass and not rules.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from hlow.analysis.splats import splat_value
from hlow.indexing.rounding import ceil_div
from hlow.ir import Computation, DType, Node, Op, build, make
from hlow.ir.graph import post_order
from hlow.ir.rewrite import Rebuilder, map_callees
from hlow.passes.simplify.licm import hoistable

_SIMPLIFIED = frozenset({Op.LOOP, Op.SWITCH})
_MOST_UNROLLED_TRIPS = 8
_MOST_UNROLLED_NODES = 800


def simplify_control_flow(computation: Computation) -> Computation:
    """The computation itself, if nothing changed."""
    if "control flow" in computation.unchanged_by or _SIMPLIFIED.isdisjoint([x.op for x in computation.callers]):
        return computation
    new, used = Rebuilder(computation), _used_results(computation)
    effects: list[Node] = []
    for old in computation.nodes:
        node = new.on_new_operands(old)
        if old.op in _SIMPLIFIED:
            simplify = _simplify_loop if node.op is Op.LOOP else _simplify_switch
            node = simplify(map_callees(node, simplify_control_flow), used[old], effects)
        elif old.op.may_have_effects and old.has_effects:
            effects.append(node)
        new[old] = node
    if (finished := new.finish([x for x in effects if x.has_effects])) is computation:
        computation.unchanged_by.add("control flow")
    return finished


def _used_results(computation: Computation) -> dict[Node, set[int]]:
    used: dict[Node, set[int]] = defaultdict(set)
    for node in (*computation.nodes, *build.elements(computation.root)):
        if node.op is Op.GET_TUPLE_ELEMENT:
            used[node.operands[0]].add(node.attrs["index"])
    return used


def _is_splat(node: Node) -> bool:
    return splat_value(node) is not None


def _rebuilt(
    old: Computation, parameters: Sequence[Node], known: dict[Node, Node], results: Sequence[Node] | None
) -> Computation:
    """`old` on new parameters. `known` says what its nodes become, and `results` which of them it returns."""
    new = build.substitute(old, known)
    root = new[old.root] if results is None else build.tuple_of(new[x] for x in results)
    return Computation(old.name, parameters, root, [new[x] for x in old.effects])


def _inlined(callee: Computation, arguments: Sequence[Node], effects: list[Node]) -> list[Node]:
    new = build.substitute(callee, dict(zip(callee.parameters, arguments)))
    effects += [new[x] for x in callee.effects]
    return [new[x] for x in callee.results]


def _finished(node: Node, new: Node, results: dict[int, Node], effects: list[Node]) -> Node:
    """A tuple in place of `node`, with zeros for the results that nothing uses."""
    new.origin = node.origin
    effects.append(new)
    return build.tuple_of(results.get(i) or build.full(shape, 0) for i, shape in enumerate(node.type.leaves()))


def _simplify_switch(node: Node, used: set[int], effects: list[Node]) -> Node:
    """Inline the branch of a known choice; else pass only what is read, and return only what is `used`."""
    (which, *operands), branches = node.operands, node.attrs["branch_computations"]
    if which.op is Op.CONSTANT or len(branches) == 1:
        choice = int(which.attrs["value"]) if len(branches) > 1 else 0
        return build.tuple_of(_inlined(branches[choice if 0 <= choice < len(branches) else -1], operands, effects))
    live = sorted(used)
    read = {p for branch in branches for p in post_order([*branch.effects, *(branch.results[i] for i in live)])}
    needed = [x for i, x in enumerate(operands) if not _is_splat(x) and any(b.parameters[i] in read for b in branches)]
    passed = list(dict.fromkeys(needed))
    if passed == operands and len(live) == len(branches[0].results):
        effects.append(node)
        return node
    rebuilt = []
    for branch in branches:
        parameters = {x: build.parameter(i, x.type) for i, x in enumerate(passed)}
        known = {p: parameters.get(x, x) for p, x in zip(branch.parameters, operands)}
        rebuilt.append(_rebuilt(branch, list(parameters.values()), known, [branch.results[i] for i in live]))
    new = make(Op.SWITCH, which, *passed, branch_computations=rebuilt)
    return _finished(node, new, dict(zip(live, build.elements(new))), effects)


def _simplify_loop(node: Node, used: set[int], effects: list[Node]) -> Node:
    """Unroll a brief loop; else keep as state only what changes and is needed, and hoist its invariants."""
    operands, condition, body = node.operands, node.attrs["condition"], node.attrs["body"]
    trips = node.attrs["trip_count"] if node.attrs["trip_count"] >= 0 else _trip_count(node)
    if _should_unroll(body, trips):
        state = list(operands[: len(body.results)])
        for _ in range(trips):
            state = _inlined(body, [*state, *operands[len(state) :]], effects)
        return build.tuple_of(state)

    changing = {i for i, result in enumerate(body.results) if not _keeps(result, body.parameters[i], operands[i])}
    unchanged = set(range(len(operands))) - changing
    needed = _needed_parameters(condition, body, used & changing, changing)
    carried = sorted(needed & changing)
    state = [operands[i] for i in carried]
    of_condition, of_body = (_hoisted(callee, operands, unchanged) for callee in (condition, body))
    invariants = [operands[i] for i in sorted(needed & unchanged) if not _is_splat(operands[i])]
    invariants = list(dict.fromkeys([*invariants, *of_body.values(), *of_condition.values()]))
    if len(state) == len(body.results) and (*state, *invariants) == operands and trips == node.attrs["trip_count"]:
        effects.append(node)
        return node

    def on_new_operands(old: Computation, hoisted: dict[Node, Node], results: Sequence[Node] | None) -> Computation:
        parameters = build.parameters_like(state + invariants)
        passed = dict(zip(invariants, parameters[len(state) :]))
        known = {old.parameters[i]: passed.get(operands[i], operands[i]) for i in unchanged}
        known |= {old.parameters[i]: parameter for i, parameter in zip(carried, parameters)}
        return _rebuilt(old, parameters, known | {x: passed[outside] for x, outside in hoisted.items()}, results)

    condition = on_new_operands(condition, of_condition, None)
    body = on_new_operands(body, of_body, [body.results[i] for i in carried])
    new = make(Op.LOOP, *state, *invariants, condition=condition, body=body, trip_count=trips)
    return _finished(node, new, {i: operands[i] for i in unchanged} | dict(zip(carried, build.elements(new))), effects)


def _hoisted(callee: Computation, operands: Sequence[Node], unchanged: set[int]) -> dict[Node, Node]:
    """The invariants that are worth hoisting, and what each is outside the loop."""
    inside = hoistable(callee, {callee.parameters[i] for i in unchanged})
    outside = dict(zip(callee.parameters, operands))
    for node in post_order(inside):
        if node not in outside:
            outside[node] = node.with_operands_from(outside)
    return {x: outside[x] for x in inside}


def _keeps(result: Node, parameter: Node, initial: Node) -> bool:
    """Whether a piece of state always has its initial value."""
    if result is parameter:
        return True
    return _is_splat(result) and _is_splat(initial) and splat_value(result).tobytes() == splat_value(initial).tobytes()


def _needed_parameters(condition: Computation, body: Computation, used: set[int], changing: set[int]) -> set[int]:
    """The operands that the used results, the condition and the side effects depend on, over any number of trips."""
    pending = [condition.root, *condition.effects, *body.effects, *(body.parameters[i] for i in used)]
    seen, needed = set(pending), set()
    while pending:
        node = pending.pop()
        sources = node.operands
        if node.op is Op.PARAMETER:
            needed.add(number := node.attrs["number"])
            sources = (body.results[number],) if number in changing else ()
        for source in sources:
            if source not in seen:
                seen.add(source)
                pending.append(source)
    return needed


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
    if trips in (0, 1):
        return True
    if not 1 < trips <= _MOST_UNROLLED_TRIPS or trips * len(body.nodes) > _MOST_UNROLLED_NODES:
        return False
    light = (Op.PARAMETER, Op.CONSTANT, Op.TUPLE, Op.BROADCAST, Op.RESHAPE, Op.SLICE, Op.DYNAMIC_SLICE)
    return all(node.op in light or (node.op.elementwise and node.op.row.cost <= 2) for node in body.nodes)
