"""The proof that a tile of a vmapped `while` may stop once its own members have: a finished member never changes.

Such a loop goes on while `any(p)`. With false for `p` in the body, the new state must simplify to the old. Since the
members never mix, what holds for all of them at once holds for each alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from hlow.analysis.votes import going_on
from hlow.ir import Node, Op, build
from hlow.ir.graph import post_order
from hlow.passes.ensembles.members import Members, NotAnEnsembleError, Site
from hlow.passes.ensembles.prover import Prover, implied, inlined


def check_stopping(members: Members, operands: Sequence[Node], used: Iterable[int]) -> None:
    """For a loop on these operands, of which these results are used, and for all the loops within it."""
    if members.votes:
        _check_site(Prover(), members, members.site, operands, set(used))


def _check_site(prover: Prover, members: Members, site: Site, operands: Sequence[Node], used: set[int]) -> None:
    """`operands` are in terms of the outermost computation."""
    if votes := members.votes.get(site.scopes[0]):
        condition, body = site.node.callees
        if len(votes) > 1 or (goes_on := going_on(condition, votes[0])) is None:
            raise NotAnEnsembleError("its condition mixes the members, other than to ask whether any goes on")
        tested = votes[0].operands[0]
        read = {x.attrs["number"] for x in post_order([tested]) if x.op is Op.PARAMETER}
        kept = sorted(i for i in used | read if i < len(body.results))
        if not _Loop(prover, site.node, operands, tested, not goes_on).freezes(kept, members.count):
            raise NotAnEnsembleError("its state may change after a member has finished, for as long as others go on")
    for scope in site.scopes:
        if inner := [each for each in scope.sites.values() if any(x in members.votes for x in each.all_scopes())]:
            given = prover.any_trip(site.node, operands) if site.node.op is Op.LOOP else operands[1:]
            known = inlined(scope.computation, given)
            for each in inner:
                numbers = {x.attrs["index"] for x in scope.computation.users[each.node]}
                _check_site(prover, members, each, [known[x] for x in each.node.operands], numbers)


class _Loop:
    """A loop that goes on while any element of `tested`, which is in its condition, is not `ended`."""

    def __init__(self, prover: Prover, node: Node, operands: Sequence[Node], tested: Node, ended: bool) -> None:
        self.condition, self.body = node.callees
        self.prover, self.operands, self.tested, self.ended = prover, operands, tested, ended
        self.before = prover.any_trip(node, operands)

    def test(self, state: Sequence[Node]) -> Node:
        return inlined(self.condition, [*state, *self.before[len(state) :]])[self.tested]

    def trip(self, state: Sequence[Node]) -> list[Node]:
        known = inlined(self.body, state)
        return [known[x] for x in self.body.results]

    def freezes(self, kept: list[int], members: int) -> bool:
        if self._keeps(kept, self.before):
            return True
        # Equinox tests the state afresh, but masks the trip by a flag that it carries, which is always the same.
        is_flag = self.tested.shape.size == members and not self.ended
        flags = [i for i, x in enumerate(self.body.results) if is_flag and x.type == self.tested.type]
        return any(self._follows_test(i) and self._keeps([*kept, i], self._with_flag(i, False)) for i in flags)

    def _keeps(self, kept: list[int], state: Sequence[Node]) -> bool:
        after = self.trip(state)
        test, *pairs = self.prover.simplified([self.test(state), *(x for i in kept for x in (state[i], after[i]))])
        pairs = self.prover.simplified(pairs, implied(test, self.ended))
        return pairs[::2] == pairs[1::2]

    def _follows_test(self, flag: int) -> bool:
        """By induction. A trip on which the flag is false changes nothing, which the caller checks."""
        after = self.trip(self._with_flag(flag, True))
        pairs = self.prover.simplified([self.operands[flag], self.test(self.operands), after[flag], self.test(after)])
        return pairs[::2] == pairs[1::2]

    def _with_flag(self, flag: int, value: bool) -> list[Node]:
        return [build.full(x.shape, value) if i == flag else x for i, x in enumerate(self.before)]
