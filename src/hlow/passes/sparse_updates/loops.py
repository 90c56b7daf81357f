"""Rewriting loops. An inner one may borrow an array that it updates, and give it back with a patch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_

from hlow.analysis.updates import has_large_arrays, is_large
from hlow.decompositions.floats import is_negative_zero
from hlow.ir import Computation, Node, Op, build, make
from hlow.passes.sparse_updates.backgrounds import Constant
from hlow.passes.sparse_updates.commits import Loans, any_of
from hlow.passes.sparse_updates.journals import Journal
from hlow.passes.sparse_updates.negative_zeros import NegativeZeros
from hlow.passes.sparse_updates.predication import predicate_loops
from hlow.passes.sparse_updates.regions import are_small
from hlow.passes.sparse_updates.rewriter import Rewriter, Setting, rewritten, with_parameters
from hlow.passes.sparse_updates.switches import inner_switch


def outermost_loop(old: Node, node: Node, zeros: NegativeZeros) -> Node:
    """A loop whose first results are the old one's.

    An inner loop cannot tell whether an array has gained a -0 since it last ran. So where the trips make none, but
    the initial state may hold some, a second loop that knows of none takes over once they are gone.
    """
    node = predicate_loops(node)
    setting, body = Setting(zeros, _visit_call), node.attrs["body"]

    def rewrite(loop: Node, known: Setting) -> Node:
        new = _body(loop, known)
        return _with_body(loop, new, new.results(), [x.initial() for x in new.memory.scratches])

    wary = zeros.inside(old, afresh=True)
    first = rewrite(node, setting._replace(zeros=wary))
    is_nested = any(x.op is Op.LOOP for each in body.call_graph() for x in each.nodes)
    if not (wary.doubts and is_nested) or node.has_effects:
        return first
    floats = [i for i, x in enumerate(body.results) if is_large(x) and x.dtype.is_float and x.dtype.bits >= 16]
    hoped, hopeful = zeros.hoping(old, floats)
    if not hoped or any(body.results[i].dtype.bits < 16 for i in hoped):
        return first
    state = build.elements(_while_negative_zeros(first, hoped))[: len(body.results)]
    rest = node.with_operands([*state, *node.operands[len(state) :]]).with_attrs(trip_count=-1)
    second = rewrite(rest, setting._replace(zeros=hopeful))
    return first if hopeful.doubts or second.attrs["body"] == first.attrs["body"] else second


def _while_negative_zeros(loop: Node, numbers: Iterable[int]) -> Node:
    old = loop.attrs["condition"]
    remain = reduce(or_, (any_of(is_negative_zero(old.parameters[i])) for i in numbers))
    return loop.with_attrs(
        condition=Computation("has_negative_zeros", old.parameters, old.root & remain), trip_count=-1
    )


def _visit_call(outer: Rewriter, old: Node, node: Node) -> Node:
    if not has_large_arrays(old):
        return node
    return _inner_loop(outer, old, node) if old.op is Op.LOOP else inner_switch(outer, old, node)


def _inner_loop(outer: Rewriter, old: Node, node: Node) -> Node:
    """Where a loop updates an array that must survive, a journal undoes its trips, and its result is a patch."""
    trips, count = node.attrs["trip_count"], len(node.attrs["body"].results)
    setting = outer.setting._replace(zeros=outer.zeros.inside(node))
    lent = [i for i in outer.may_be_lazy(old) if trips > 0 and _is_worth_lending(outer, node.operands[i])]
    body = _body(node, setting, lent)
    while (fit := [i for i in lent if _suits_journal(body, i, trips)]) != lent:
        body = _body(node, setting, lent := fit)
    journals: dict[int, tuple[Journal, int]] = {}  # each with where its state begins
    for i in lent:
        regions = body.of(body.lazy_results[i]).regions
        journal = Journal(regions, [body.read(body.old.parameters[i], region) for region in regions], trips)
        journals[i] = journal, len(body.state)
        body.state += journal.state

    results, loans = body.results(), Loans(outer)
    operands = tuple(loans.of(x) if i in lent else outer.whole(x) for i, x in enumerate(node.operands))
    scratches = [loans.of_scratch(x) for x in body.memory.scratches]
    loop = _with_body(node if operands == node.operands else node.with_operands(operands), body, results, scratches)
    outer.calls[old], results = loop, build.elements(loop)
    gained, undone = results[count + len(scratches) :], []
    for i, (journal, first) in journals.items():
        logs, array = gained[first : first + len(journal.state)], results[i]
        written = journal.all_regions(logs)
        undone.append(journal.undone(array, logs))
        results[i] = outer.patched(node.operands[i], written, [region.read(array) for region in written])
    loans.take_back(undone + results[count : count + len(scratches)])
    return loop if len(results) == count else build.tuple_of(results[:count])


def _is_worth_lending(outer: Rewriter, node: Node) -> bool:
    return isinstance(outer.of(node).background, Constant) or (outer.can_lend(node) and outer.is_still_needed(node))


def _suits_journal(body: Rewriter, number: int, trips: int) -> bool:
    patch, parameter = body.of(body.lazy_results[number]), body.old.parameters[number]
    every_trip = [replace(region, batch=(trips, *region.batch)) for region in patch.regions]
    return patch.base is parameter and bool(every_trip) and are_small(every_trip, parameter)


def _body(loop: Node, setting: Setting, kept: Iterable[int] = ()) -> Rewriter:
    body = loop.attrs["body"]
    return rewritten(body, setting._replace(kept=[body.parameters[i] for i in kept], state=len(body.results)))


def _with_body(loop: Node, body: Rewriter, results: list[Node], scratches: Sequence[Node]) -> Node:
    """The loop's results are then the old ones, the `scratches`, and the other state that the body has gained."""
    old, test, count = body.old, loop.attrs["condition"], len(results)
    gained = [*body.memory.scratches.values(), *(x.parameter for x in body.state)]
    results = [*results, *map(body.memory.fetch, gained[: len(scratches)]), *(x.result for x in body.state)]
    if body.is_unchanged(results):
        return loop

    def widened(values: Sequence[Node], more: Iterable[Node]) -> list[Node]:
        return [*values[:count], *more, *values[count:]]

    return make(
        Op.LOOP,
        *widened(loop.operands, [*scratches, *(x.initial for x in body.state)]),
        origin=loop.origin,
        condition=with_parameters(test.name, widened(test.parameters, gained), test.root, test.effects),
        body=with_parameters(old.name, widened(old.parameters, gained), build.tuple_of(results), body.effects()),
        trip_count=loop.attrs["trip_count"],
    )
