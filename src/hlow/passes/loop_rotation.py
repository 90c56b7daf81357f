"""Loop rotation for a vmapped `while`, whose condition and body both test which members go on.

Testing once, at the end of a trip, is less work. It is also safer: two copies of a test may round differently, and if
the condition's goes on where the body's has stopped, the loop never ends.
"""

from __future__ import annotations

from hlow.analysis.votes import votes_in
from hlow.ir import Computation, DType, Node, Op, build, make
from hlow.ir.graph import post_order
from hlow.ir.rewrite import CONTROL_FLOW, Rules, rebuild, rewrite


def rotate_loops(computation: Computation, *, wide_flags: bool) -> Computation:
    """With `wide_flags` the test is carried as integers as wide as what it compares, as SIMD masks are.

    Before:
        while any(p(x)): x = select(p(x), f(x), x)
    After:
        flags = p(x); while any(flags): x = select(flags, f(x), x); flags = p(x)
    """
    conditions = [x.attrs["condition"] for each in computation.call_graph() for x in each.callers if x.op is Op.LOOP]
    if not any(next(votes_in(condition.root), None) for condition in conditions):
        return computation
    return rebuild(computation, lambda _, x: _rotated(x, wide_flags) if x.op is Op.LOOP else x, into=CONTROL_FLOW)


def _rotated(loop: Node, wide_flags: bool) -> Node:
    condition, body = loop.callees
    vote = next(votes_in(condition.root), None)
    if vote is None or loop.has_effects or (tested := vote.operands[0]).op is Op.PARAMETER:
        return loop

    def test(arguments: list[Node]) -> Node:
        return build.substitute(condition, dict(zip(condition.parameters, arguments)))[tested]

    both = Computation(body.name, body.parameters, build.tuple_of([*body.results, test(list(body.parameters))]))
    both = rewrite(both, Rules(), nested=False)  # CSE
    *results, again = both.results
    if len(both.users[again]) == 1:
        return loop
    compared = [x.operands[0].dtype.bits for x in post_order([tested]) if x.op is Op.COMPARE]
    dtype = DType.integer(max([8, *compared]), signed=True) if wide_flags else DType.PRED

    def packed(x: Node) -> Node:
        return -build.convert(x, dtype) if wide_flags else x

    state, invariants = list(loop.operands[: len(results)]), list(loop.operands[len(results) :])
    operands = [*state, packed(test([*state, *invariants])), *invariants]

    def on_flags(old: Computation, flags: Node) -> tuple[list[Node], dict[Node, Node]]:
        parameters = build.parameters_like(operands)
        *given, carried = parameters[: len(state) + 1]
        known = dict(zip(old.parameters, given + parameters[len(state) + 1 :]))
        return parameters, build.substitute(old, known | {flags: carried < 0 if wide_flags else carried})

    parameters, new = on_flags(condition, tested)
    rotated = Computation(condition.name, parameters, new[condition.root])
    parameters, new = on_flags(both, again)
    after = [new[x] for x in results]
    flags = packed(test(after + parameters[len(state) + 1 :]))
    body = Computation(body.name, parameters, build.tuple_of([*after, flags]))
    return build.tuple_of(
        build.elements(make(Op.LOOP, *operands, condition=rotated, body=body, origin=loop.origin))[:-1]
    )
