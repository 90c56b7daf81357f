"""A vmapped `while` whose body asks `any(q)`, where `q` stays false once it is: Diffrax's "is this a first step?".

That mixes the members, but only on the first few trips. So the question moves to a new loop outside, and the old one
takes the answer as an invariant. While that is true it makes one trip; then it runs to its end.

Before:
    while any(p(x)): x = f(x, any(q(x)))
After:
    again = true
    while again and any(p(x)):
        again = any(q(x))
        while any(p(x)): x = f(x, again); if again: break
"""

from __future__ import annotations

from hlow.analysis.reducers import sole_op
from hlow.analysis.splats import splat_value
from hlow.analysis.votes import going_on, votes_in
from hlow.ir import Computation, DType, Node, Op, build, make
from hlow.ir.graph import post_order
from hlow.ir.records import NamedTuple
from hlow.passes.ensembles.prover import Prover, anything_like, implied, inlined

_CHEAP = (Op.PARAMETER, Op.CONSTANT, Op.BROADCAST, Op.RESHAPE)


class Settled(NamedTuple):
    outer: Node  # its results start with the old loop's
    inner: Node
    operands: list[Node]  # on which the inner loop would make all the trips, if its answers could change


def settled(loop: Node) -> Settled | None:
    condition, body = loop.callees
    vote, questions = next(votes_in(condition.root), None), list(filter(_is_question, body.nodes))
    if vote is None or not questions or not going_on(condition, vote) or splat_value(vote.operands[1]) != 0:
        return None
    if loop.has_effects or not _stay_false(loop, questions):
        return None
    count, true = len(body.results), build.constant(True, DType.PRED)

    def with_answers(given: list[Node], answers: list[Node]) -> list[Node]:
        """The inner loop's operands. Its state gains whether it has yet to make a trip."""
        return [*given[:count], true, *given[count:], *answers, _any_of(answers)]

    operands = [*loop.operands[:count], true, *loop.operands[count:]]
    parameters = build.parameters_like(operands)
    given = parameters[:count] + parameters[count + 1 :]
    answers = inlined(body, given)
    inner = _inner_loop(loop, with_answers(given, [answers[x] for x in questions]), vote, questions)
    trip = Computation("settling", parameters, build.tuple_of([*build.elements(inner)[:count], inner.operands[-1]]))
    again = Computation(condition.name, parameters, parameters[count] & inlined(condition, given)[condition.root])
    outer = make(Op.LOOP, *operands, condition=again, body=trip, origin=loop.origin)
    return Settled(outer, inner, with_answers(list(loop.operands), list(map(anything_like, questions))))


def _is_question(node: Node) -> bool:
    if node.op is not Op.REDUCE or sole_op(node.attrs["to_apply"]) is not Op.OR or node.dtype is not DType.PRED:
        return False
    is_any = not node.dims and bool(node.operands[0].dims) and splat_value(node.operands[1]) == 0
    return is_any and all(x.op.elementwise or x.op in _CHEAP for x in post_order(node.operands))


def _stay_false(loop: Node, questions: list[Node]) -> bool:
    prover, body, false = Prover(), loop.attrs["body"], build.constant(False, DType.PRED)
    before = prover.any_trip(loop, loop.operands)
    now = build.substitute(body, dict(zip(body.parameters, before)) | dict.fromkeys(questions, false))
    then = inlined(body, [*(now[x] for x in body.results), *before[len(body.results) :]])
    asked = prover.simplified([trip[x.operands[0]] for x in questions for trip in (now, then)])
    facts = {node: value for x in asked[::2] for node, value in implied(x, False).items()}
    return all(splat_value(x) == 0 for x in prover.simplified(asked[1::2], facts))


def _inner_loop(loop: Node, operands: list[Node], vote: Node, questions: list[Node]) -> Node:
    """While it makes single trips, every tile makes them, so that the state which all members share keeps in step."""
    (condition, body), parameters = loop.callees, build.parameters_like(operands)
    count = len(body.results)
    is_first, is_single = parameters[count], parameters[-1]
    given = parameters[:count] + parameters[count + 1 :]
    known = dict(zip(condition.parameters, given))
    forced = vote.with_operands([build.substitute(condition, known)[vote.operands[0]], is_single])
    goes_on = build.substitute(condition, known | {vote: forced})[condition.root] & (is_first | ~is_single)
    new = build.substitute(body, dict(zip([*body.parameters, *questions], given)))
    results = build.tuple_of([*(new[x] for x in body.results), build.constant(False, DType.PRED)])
    callees = Computation(condition.name, parameters, goes_on), Computation(body.name, parameters, results)
    return make(Op.LOOP, *operands, condition=callees[0], body=callees[1], origin=loop.origin)


def _any_of(answers: list[Node]) -> Node:
    return answers[0] if len(answers) == 1 else answers[0] | _any_of(answers[1:])
