"""The simplifier: rewrites that keep every result, NaN, infinity and -0 included, repeated to a fixed point.

The algebraic simplifier's rules and constant folding run in `ir.rewrite`, which does CSE and DCE as it goes. At each
loop and conditional it pauses for `control_flow`, which specialises their callees. So constants flow inwards and
invariants outwards in one descent, and a body is rewritten about twice however deeply it is nested.
"""

from __future__ import annotations

from itertools import groupby

from hlow.ir import Computation
from hlow.ir.graph import post_order
from hlow.ir.rewrite import Rewriter, Rules
from hlow.passes import barriers
from hlow.passes.simplify import arithmetic, constant_folding, idioms, movement, top_k, zero_sized
from hlow.passes.simplify.control_flow import MOST_ROUNDS, ControlFlow, Edit, is_control

_RULES = Rules(*[x.rules for x in (zero_sized, constant_folding, movement, arithmetic, idioms, top_k, barriers)])


def algebraic_rules() -> Rules:
    """For one pass."""
    constant_folding.renew_budget()
    return _RULES


def simplify(computation: Computation) -> Computation:
    return _Simplifier().simplified(computation)


class _Simplifier:
    def __init__(self) -> None:
        self.rules = algebraic_rules()
        # By id, since equal computations have different origins; holding the old one keeps its id from reuse.
        self.finished: dict[int, tuple[Computation, Computation]] = {}

    def simplified(self, old: Computation) -> Computation:
        if old.is_simplified:
            return old
        if id(old) not in self.finished:
            self.finished[id(old)] = old, self.edited(old, None)
        return self.finished[id(old)][1]

    def edited(self, computation: Computation, edit: Edit | None) -> Computation:
        """Simplified, with any edit made on the way."""
        for i in range(MOST_ROUNDS):
            computation, is_final = self.round(computation, None if i else edit, is_first=not i)
            if is_final:
                break
        computation.is_simplified = True
        return computation

    def round(self, old: Computation, edit: Edit | None, *, is_first: bool) -> tuple[Computation, bool]:
        parameters, known, root = edit or Edit(old.parameters, {}, old.root)
        nodes = post_order([*old.effects, root], known) if edit else old.nodes
        rewriter = Rewriter(self.rules, self.simplified)
        rewriter.settle(parameters)
        rewriter.settled |= {x: rewriter.final(replacement) for x, replacement in known.items()}
        flow = ControlFlow(rewriter, self.edited)
        if any(map(is_control, old.callers)):
            flow.find_uses(nodes, root, may_merge=is_first)
            for are_control, run in groupby(nodes, is_control):
                (flow if are_control else rewriter).settle(list(run))
        else:
            rewriter.settle(nodes)
        new, root = old, rewriter.settled[root]
        effects = [effect for node in old.effects for effect in flow.effects_of(node)]
        if edit or root is not old.root or effects != old.effects:
            new = Computation(old.name, parameters, root, effects)
        return new, flow.is_final(new)
