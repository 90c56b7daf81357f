"""The simplifier: rewrites that keep every result, NaN, infinity and -0 included, repeated to a fixed point.

The algebraic simplifier's rules and constant folding run in `ir.rewrite`, which does CSE and DCE as it goes. Between
its runs come the while-loop simplifier and LICM.
"""

from __future__ import annotations

from hlow.ir import Computation
from hlow.ir.rewrite import Rules, rewrite
from hlow.passes import barriers
from hlow.passes.simplify import arithmetic, constant_folding, idioms, movement, top_k, zero_sized
from hlow.passes.simplify.control_flow import simplify_control_flow

_MOST_ROUNDS = 8  # each can lift work out of one more level of loops
_FIRST = Rules(zero_sized.rules, constant_folding.rules)
_LAST = Rules(movement.rules, arithmetic.rules, idioms.rules, top_k.rules, barriers.rules)


def algebraic_rules() -> Rules:
    return Rules(_FIRST, constant_folding.folding(), _LAST)


def simplify(computation: Computation) -> Computation:
    rules = algebraic_rules()
    computation = _rewritten(computation, rules)
    for _ in range(_MOST_ROUNDS):
        changed = simplify_control_flow(computation)
        if changed is computation:
            break
        computation = _rewritten(changed, rules)
    return computation


def _rewritten(computation: Computation, rules: Rules) -> Computation:
    """A callee that nothing has changed since an earlier round, or an earlier run of this pass, is skipped."""
    new = rewrite(computation, rules, skips=lambda each: "algebra" in each.unchanged_by)
    for each in new.call_graph():
        each.unchanged_by.add("algebra")
    return new
