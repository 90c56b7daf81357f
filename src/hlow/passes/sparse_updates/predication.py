"""Predication: moving a select into the uncounted inner loop whose results it may discard, as `vmap` of `while` makes.

No journal could undo such a loop, so its array would be copied to keep the old version. With the mask inside, the old
version is no longer needed afterwards.

Before:
    y = while any(q): x = f(x)
    z = select(p, g(y), old)
After:
    x = select(p, x, old)
    y = while any(q & p): x = select(p, f(x), x)
    z = select(p, g(y), y)

Where `p` is false the loop's other results change too, so it must be shown that nothing sees them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

from hlow.analysis.updates import is_large
from hlow.analysis.votes import going_on
from hlow.ir import Computation, Node, Op, build, make
from hlow.ir.graph import post_order
from hlow.ir.rewrite import CONTROL_FLOW, Rebuilder, Rules, map_callees, rewrite
from hlow.passes.ensembles.members import Members, NotAnEnsembleError, Site
from hlow.passes.ensembles.stopping import check_stopping
from hlow.passes.ensembles.ties import Axis, tie_of
from hlow.passes.sparse_updates.commits import UPDATES
from hlow.passes.sparse_updates.memory import GAINED
from hlow.passes.sparse_updates.rewriter import with_parameters


def predicate_loops(call: Node) -> Node:
    """A loop or a switch, with this done to the loops inside it, innermost first."""
    return map_callees(call, _within)


def _within(computation: Computation) -> Computation:
    if CONTROL_FLOW.isdisjoint([node.op for node in computation.nodes]):
        return computation
    new = Rebuilder(computation)
    for old in computation.nodes:
        node = new.on_new_operands(old)
        new[old] = predicate_loops(node) if old.op in CONTROL_FLOW else node
    computation = new.finish()
    # Last first, since a change leaves the nodes before it as they are.
    for loop in list(filter(_is_uncounted, reversed(computation.nodes))):
        for side in (1, 2):
            with suppress(NotAnEnsembleError):
                computation = _predicated(computation, loop, side) or computation
    return computation


def _is_uncounted(node: Node) -> bool:
    return node.op is Op.LOOP and node.attrs["trip_count"] < 0


def _versions(node: Node) -> set[Node]:
    """A value, and those that it comes from by updates, selects and changes of shape."""
    found, pending = set(), [node]
    while pending:
        if (x := pending.pop()) not in found:
            found.add(x)
            if x.op in (*UPDATES, Op.RESHAPE, Op.TRANSPOSE):
                pending.append(x.operands[0])
            elif x.op is Op.SELECT:
                pending += x.operands[1:]
    return found


def _mask_of(select: Node) -> tuple[Node, Axis | None]:
    """What its predicate is spread from; and if that has one long axis, along which axis."""
    steps, source = [], select.operands[0]
    while source.op in (Op.BROADCAST, Op.RESHAPE):
        steps.append(source)
        source = source.operands[0]
    long = [d for d, size in enumerate(source.dims) if size > 1]
    axis = Axis(long[0]) if len(long) == 1 else None
    for step in reversed(steps):
        tie = tie_of(step, 0, axis, source.shape.size) if axis else None
        axis = tie.result if tie else None
    return source, axis


def _selected_arrays(computation: Computation, loop: Node, side: int) -> dict[Node, Node]:
    """Each select between a large result of the loop and an older version of that array; and the result."""
    body, found = loop.attrs["body"], {}
    selects = [x for x in computation.nodes if x.op is Op.SELECT and is_large(x)]
    for result in filter(is_large, computation.users.get(loop, ())):
        i = result.attrs["index"]
        if body.parameters[i] in _versions(body.results[i]):
            older = _versions(loop.operands[i])
            alike = (x for x in selects if x.type == result.type and x.operands[3 - side] in older)
            if select := next((x for x in alike if result in _versions(x.operands[side])), None):
                found[select] = result
    return found


def _predicated(computation: Computation, loop: Node, side: int) -> Computation | None:
    """`side` is the number of the selects' operand that comes from the loop."""
    inside = [x for callee in loop.callees for each in callee.call_graph() for x in each.nodes]
    if loop.has_effects or any(x.op is Op.HOST_CALL for x in inside):
        return None
    if not (arrays := _selected_arrays(computation, loop, side)):
        return None
    mask = _mask_of(next(iter(arrays)))[0]
    arrays = {select: result for select, result in arrays.items() if _mask_of(select)[0] is mask}
    dims = {result.attrs["index"]: _mask_of(select)[1] for select, result in arrays.items()}
    axes: dict[Node, Axis | None] = dict.fromkeys(computation.users[loop])
    vote = None
    if mask.shape.size > 1:
        given = {i: axis for i, axis in dims.items() if axis and loop.operands[i].dims[axis.dim] == mask.shape.size}
        # A loop further in might never end on the state that a masked member is left with.
        if len(given) < len(dims) or any(map(_is_uncounted, inside)):
            return None
        members = Members(site := Site(loop), mask.shape.size)
        members.find(given)
        check_stopping(members, loop.operands, [x.attrs["index"] for x in axes])
        axes = {x: axis for x in axes if (axis := members.axes.get(site.results[x.attrs["index"]]))}
        vote = next(iter(members.votes.get(site.scopes[0], ())), None)
        if vote and not (vote.operands[0].shape.size == mask.shape.size and going_on(site.scopes[0].computation, vote)):
            return None
    if not _is_seen_only_under(mask, side, computation, axes) or loop in post_order([mask]):
        return None

    operands, mask = list(loop.operands), mask if side == 1 else ~mask
    for select, result in arrays.items():
        i = result.attrs["index"]
        operands[i] = _masked(mask, dims[i], operands[i], select.operands[3 - side])
    masked = _masked_loop(loop, operands, mask, dims, vote)
    new = Rebuilder(computation)
    for old in computation.nodes:
        node = masked if old is loop else new.on_new_operands(old)
        new[old] = _after(node, side, new[arrays[old]]) if old in arrays else node
    return new.finish()


def _after(select: Node, side: int, result: Node) -> Node:
    operands = list(select.operands)
    operands[3 - side] = result
    return result if operands[side] is result else select.with_operands(operands)


def _is_seen_only_under(mask: Node, side: int, computation: Computation, results: Mapping[Node, Axis | None]) -> bool:
    """Whether every path from these values ends at a select by the mask, with the members unmixed along the way."""
    axes = dict(results)
    for node in computation.nodes:
        slots = {slot: axes[x] for slot, x in enumerate(node.operands) if x in axes}
        if not slots or (node.op is Op.SELECT and list(slots) == [side] and _mask_of(node) == (mask, slots[side])):
            continue
        if node.op in (*CONTROL_FLOW, Op.HOST_CALL, Op.TUPLE) or node.has_effects:
            return False
        ties = [tie_of(node, slot, axis, mask.shape.size) for slot, axis in slots.items() if axis]
        if not all(ties) or len(set(ties)) > 1:
            return False
        axes[node] = next((tie.result for tie in ties if tie), None)
    return computation.root not in axes


def _masked(mask: Node, axis: Axis | None, new: Node, old: Node) -> Node:
    if new is old:
        return old
    flat = build.reshape(mask, [mask.shape.size] if axis else [])
    return build.select(build.broadcast(flat, new.dims, [axis.dim] if axis else []), new, old)


def _masked_loop(
    loop: Node, operands: Sequence[Node], mask: Node, arrays: Mapping[int, Axis | None], vote: Node | None
) -> Node:
    """The loop on these operands, with the mask as one more invariant."""
    (condition, body), inner = loop.callees, build.parameter(GAINED, mask.shape)
    test, results, parameters = condition.root, list(body.results), body.parameters
    if mask.shape.size == 1:
        test &= build.reshape(inner, ())
    else:
        if vote:
            tested = vote.operands[0]
            alike = build.reshape(inner, tested.dims)
            test = build.substitute(condition, {tested: tested & alike})[test]
            # The body masks by its own copy of the test, which must stay the same for the loop to be rotated.
            copy = build.substitute(condition, dict(zip(condition.parameters, parameters)))[tested]
            both = rewrite(Computation(body.name, parameters, build.tuple_of([*results, copy])), Rules(), nested=False)
            *results, copy = both.results
            new = build.substitute(both, {copy: copy & alike})
            results, parameters = [new[x] for x in results], both.parameters
        for i, axis in arrays.items():
            results[i] = _masked(inner, axis, results[i], parameters[i])
    return make(
        Op.LOOP,
        *operands,
        mask,
        origin=loop.origin,
        condition=with_parameters(condition.name, [*condition.parameters, inner], test, ()),
        body=with_parameters(body.name, [*parameters, inner], build.tuple_of(results), ()),
    )
