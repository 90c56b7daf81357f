"""The proof that a tile of a vmapped `while` may stop once its own members have: a finished member never changes.

Such a loop goes on while `any(p)`. The prover is the simplifier: put false for `p` in the body, and the new state must
simplify to the old. Since the members never mix, what holds for all of them at once holds for each alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import count

from hlow.analysis.reducers import sole_op
from hlow.analysis.splats import splat_value
from hlow.ir import Computation, DType, Node, Op, build
from hlow.ir.graph import post_order
from hlow.ir.rewrite import Rules, rewrite
from hlow.passes.ensembles.members import Members, NotAnEnsembleError, Site
from hlow.passes.simplify import algebraic_rules

_RULES = Rules()
_NUMBERS = count(-1, -1)  # of parameters that stand for any value, and so equal no other


def check_stopping(members: Members, site: Site, operands: Sequence[Node], used: Iterable[int]) -> None:
    """For this loop or switch, and all within it. `operands` are in terms of the outermost computation."""
    if site.node.op is Op.LOOP and (votes := members.votes.get(site.scopes[0])):
        _check_loop(members, site, operands, set(used), votes)
    for scope in site.scopes:
        computation = scope.computation
        inner = [each for each in scope.sites.values() if any(x in members.votes for x in each.all_scopes())]
        if inner:
            given = _any_trip(site.node, operands) if site.node.op is Op.LOOP else operands[1:]
            known = _inlined(computation, given)
            for each in inner:
                numbers = [x.attrs["index"] for x in computation.users[each.node]]
                check_stopping(members, each, [known[x] for x in each.node.operands], numbers)


def _check_loop(members: Members, site: Site, operands: Sequence[Node], used: set[int], votes: list[Node]) -> None:
    condition, body = site.node.callees
    vote, is_negated = votes[0], any(x.op is Op.NOT for x in condition.users[votes[0]])
    is_any = sole_op(vote.attrs["to_apply"]) in ((Op.AND, Op.MINIMUM) if is_negated else (Op.OR, Op.MAXIMUM))
    if len(votes) > 1 or len(condition.users[vote]) > 1 or not is_any:
        raise NotAnEnsembleError("its condition mixes the members, other than to ask whether any goes on")
    tested = vote.operands[0]
    read = {x.attrs["number"] for x in post_order([tested]) if x.op is Op.PARAMETER}
    kept = sorted(i for i in used | read if i < len(body.results))
    if not _Loop(site.node, operands, tested, is_negated).freezes(kept, members.count):
        raise NotAnEnsembleError("its state may change after a member has finished, for as long as others go on")


class _Loop:
    """A loop that goes on while any element of `tested`, which is in its condition, is not `ended`."""

    def __init__(self, node: Node, operands: Sequence[Node], tested: Node, ended: bool) -> None:
        self.condition, self.body = node.callees
        self.operands, self.tested, self.ended = operands, tested, ended
        self.before = _any_trip(node, operands)

    def test(self, state: Sequence[Node]) -> Node:
        return _inlined(self.condition, [*state, *self.before[len(state) :]])[self.tested]

    def trip(self, state: Sequence[Node]) -> list[Node]:
        known = _inlined(self.body, state)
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
        test, *pairs = simplified([self.test(state), *(x for i in kept for x in (state[i], after[i]))])
        pairs = simplified(pairs, _implied(test, self.ended))
        return pairs[::2] == pairs[1::2]

    def _follows_test(self, flag: int) -> bool:
        """By induction. A trip on which the flag is false changes nothing, which the caller checks."""
        after = self.trip(self._with_flag(flag, True))
        pairs = simplified([self.operands[flag], self.test(self.operands), after[flag], self.test(after)])
        return pairs[::2] == pairs[1::2]

    def _with_flag(self, flag: int, value: bool) -> list[Node]:
        return [build.full(x.shape, value) if i == flag else x for i, x in enumerate(self.before)]


def _implied(test: Node, value: bool) -> dict[Node, Node]:
    """What is known of other arrays, if every element of this one has a value."""
    facts, pending = {}, [(test, value)]
    while pending:
        node, value = pending.pop()
        facts[node] = build.full(node.shape, value)
        joins = Op.AND if value else Op.OR
        if node.op in (joins, Op.RESHAPE, Op.TRANSPOSE, Op.NOT):
            pending += [(x, value != (node.op is Op.NOT)) for x in node.operands if x not in facts]
        elif node.op is Op.REDUCE and sole_op(node.attrs["to_apply"]) is joins:
            pending.append((node.operands[0], value))
    return facts


def simplified(values: Sequence[Node], facts: Mapping[Node, Node] | None = None) -> list[Node]:
    """Values that are surely equal come back as one node."""
    claim = Computation("claim", [], build.tuple_of(values))
    if facts:
        claim = Computation("claim", [], build.substitute(claim, facts)[claim.root])
    return list(rewrite(claim, Rules(algebraic_rules(), _RULES), nested=False).results)


def _any_trip(loop: Node, operands: Sequence[Node]) -> list[Node]:
    """The arguments of some trip: the invariants are known, and the state could be anything."""
    changing = len(loop.attrs["body"].results)
    return [*(build.parameter(next(_NUMBERS), x.type) for x in operands[:changing]), *operands[changing:]]


def _inlined(computation: Computation, arguments: Sequence[Node]) -> dict[Node, Node]:
    return build.substitute(computation, dict(zip(computation.parameters, arguments, strict=True)))


@_RULES.on(Op.LOOP)
def _pass_unchanged_state(node: Node) -> Node | None:
    """Of an inner loop that is masked by the outer one's flag, as Equinox's buffers are."""
    body = node.attrs["body"]
    masks = [x for x in node.operands[len(body.results) :] if x.dtype is DType.PRED and splat_value(x) is not None]
    if not masks:
        return None
    before = _any_trip(node, node.operands)
    known, state = _inlined(body, before), before[: len(body.results)]
    values = simplified([*state, *(known[x] for x in body.results)])
    anything = _any_trip(node, node.operands)
    return build.tuple_of(
        x if old is new else other for x, other, old, new in zip(node.operands, anything, values, values[len(state) :])
    )


@_RULES.on(Op.DYNAMIC_UPDATE_SLICE)
def _write_back_slice(node: Node) -> Node | None:
    x, update, *starts = node.operands
    return x if update.op is Op.DYNAMIC_SLICE and update.operands == (x, *starts) else None


@_RULES.on(Op.SCATTER)
def _write_back_gathered(node: Node) -> Node | None:
    match node:
        case Node(_, [x, indices, Node(Op.GATHER, [source, looked_up], gather)], scatter):
            combiner = scatter["to_apply"]
            is_same = (x, indices) == (source, looked_up) and all(gather[a] == scatter[b] for a, b in _SAME_MEANING)
            return x if is_same and combiner.root is combiner.parameters[1] else None
    return None


_SAME_MEANING = (
    ("offset_dims", "update_window_dims"),
    ("collapsed_slice_dims", "inserted_window_dims"),
    ("start_index_map", "scatter_dims_to_operand_dims"),
    ("operand_batching_dims", "input_batching_dims"),
    ("start_indices_batching_dims", "scatter_indices_batching_dims"),
    ("index_vector_dim", "index_vector_dim"),
)
