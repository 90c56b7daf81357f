"""Rewriting a conditional inside a loop.

Unless its branches just update an array in place, they return the small parts of their patches, and the patches are
put together outside as a select: if-conversion, of the large values alone.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache

from hlow.analysis.updates import is_large
from hlow.ir import Computation, Node, Op, build, make
from hlow.ir.graph import post_order
from hlow.ir.subgraphs import extract
from hlow.passes.sparse_updates.backgrounds import as_array, views_of
from hlow.passes.sparse_updates.commits import Loans
from hlow.passes.sparse_updates.rewriter import Rewriter, rewritten, with_parameters

_GENERATED = (Op.BROADCAST, Op.CONSTANT, Op.IOTA)


def inner_switch(outer: Rewriter, old: Node, node: Node) -> Node:
    node = _sunk(outer, node)
    which, *operands = node.operands
    hoisted, lendable, branches = _rewritten_branches(outer, old, node)
    exports = [_exports(branch, hoisted) for branch in branches]
    others = [i for i in range(len(branches[0].lazy_results)) if i not in hoisted]
    borrowed = [j for j in lendable if _is_borrowed(branches, j, others)]
    results = [[branch.whole(branch.lazy_results[i]) for i in others] for branch in branches]
    scratches = list(dict.fromkeys(x for branch in branches for x in branch.memory.scratches))
    callees = []
    for branch, own in zip(branches, results):
        gained = [branch.memory.scratch(*x) for x in scratches]
        own += map(branch.memory.fetch, [branch.old.parameters[j] for j in borrowed] + gained)
        own += [x if by is branch else build.full(x.shape, 0) for by, each in zip(branches, exports) for x in each]
        callees.append(_finished(branch, gained, own))

    loans, read = Loans(outer), {j for x in callees for j, each in enumerate(x.parameters) if x.users[each]}
    passed = [
        loans.of(x) if j in borrowed else outer.whole(x) if j in read else build.full(x.shape, 0)
        for j, x in enumerate(operands)
    ]
    passed += map(loans.of_scratch, scratches)
    if not hoisted and passed == operands and all(a is b for a, b in zip(callees, node.callees)):
        return node
    outer.calls[old] = make(Op.SWITCH, which, *passed, origin=node.origin, branch_computations=callees)
    returned = iter(build.elements(outer.calls[old]))
    finished = {i: next(returned) for i in others}
    loans.take_back([next(returned) for _ in borrowed + scratches])
    outside = [dict(zip(x.old.parameters, operands)) | dict(zip(each, returned)) for x, each in zip(branches, exports)]
    finished |= _selected(outer, which, list(zip(branches, outside)), hoisted)
    return build.tuple_of(finished[i] for i in sorted(finished))


def _rewritten_branches(outer: Rewriter, old: Node, node: Node) -> tuple[list[int], list[int], list[Rewriter]]:
    """The numbers of the results to hoist and of the operands that the branches may borrow; and the branches."""
    operands, setting = node.operands[1:], outer.setting._replace(zeros=outer.zeros.inside(node), state=None)
    lendable = [j for j, x in enumerate(operands) if is_large(x) and outer.can_lend(x)]
    if hoisted := outer.may_be_lazy(old):
        branches = [rewritten(x, setting._replace(kept=x.parameters), stays_lazy=True) for x in node.callees]
        if hoisted := [i for i in hoisted if _is_worth_hoisting(outer, operands, branches, i)]:
            return hoisted, lendable, branches
    sizes = {shape.size for shape in node.type.leaves()}
    lendable = [j for j in lendable if operands[j].shape.size not in sizes]
    kept = [[x.parameters[j] for j in lendable] for x in node.callees]
    return [], lendable, [rewritten(x, setting._replace(kept=own)) for x, own in zip(node.callees, kept)]


def _sunk(outer: Rewriter, switch: Node) -> Node:
    """The switch, with each branch making for itself the lazy operands that would be costly to commit."""

    def is_costly(node: Node) -> bool:
        return node in outer.lazy and not outer.lazy[node].base

    which, *operands = switch.operands
    inside, pending = set(), list(filter(is_costly, operands))
    while pending:
        if (node := pending.pop()) not in inside:
            inside.add(node)
            pending += [x for x in node.operands if is_costly(x) or x.op in _GENERATED]
    if not inside:
        return switch
    prologue, passed = extract("prologue", [x for x in post_order(operands) if x in inside], operands, lambda _: None)
    branches = []
    for old in switch.callees:
        new = build.substitute(old, dict(zip(old.parameters, prologue.results)))
        branches.append(Computation(old.name, prologue.parameters, new[old.root], [new[x] for x in old.effects]))
    return make(Op.SWITCH, which, *passed, origin=switch.origin, branch_computations=branches)


def _is_worth_hoisting(outer: Rewriter, operands: Sequence[Node], branches: Sequence[Rewriter], number: int) -> bool:
    patches = [branch.of(branch.lazy_results[number]) for branch in branches]
    large = [x for patch in patches for x in views_of(patch.background) if is_large(x.array)]
    if not all(x.is_whole and x.array.op is Op.PARAMETER for x in large):
        return False
    sources = {operands[x.array.attrs["number"]] for x in large}
    if len(sources) == 1 and all(patch.base for patch in patches):
        return outer.is_still_needed(sources.pop())  # if not, it is updated in place as it is
    return len({outer.of(x).base for x in sources}) <= 1


def _is_borrowed(branches: Sequence[Rewriter], number: int, results: Sequence[int]) -> bool:
    """Whether a branch writes to a parameter, though none of these results takes its memory over."""
    is_taken = any(x.of(x.lazy_results[i]).base is x.old.parameters[number] for x in branches for i in results)
    return not is_taken and any(x.old.parameters[number] in x.memory.current for x in branches)


def _exports(branch: Rewriter, numbers: Sequence[int]) -> list[Node]:
    """The small values that some of a branch's results are made from, besides its parameters."""
    found: list[Node] = []
    for result in (branch.lazy_results[i] for i in numbers):
        patch = branch.of(result)
        found += [x.array for x in views_of(patch.background)]
        for region in patch.regions:
            found += [branch.read(result, region), *(x for x in region.starts if isinstance(x, Node))]
    return [x for x in dict.fromkeys(found) if x.op is not Op.PARAMETER]


def _finished(branch: Rewriter, gained: Sequence[Node], results: Sequence[Node]) -> Computation:
    old = branch.old
    if branch.is_unchanged(results):
        return old
    return with_parameters(old.name, [*old.parameters, *gained], build.tuple_of(results), branch.effects())


def _selected(
    outer: Rewriter, which: Node, branches: Sequence[tuple[Rewriter, Mapping[Node, Node]]], numbers: Sequence[int]
) -> dict[int, Node]:
    """Some results, each a select among the branches' patches. A branch comes with what its values are outside."""
    selected: dict[int, Node] = {}
    is_taken = cache(which.eq)
    for k, (branch, outside) in reversed(list(enumerate(branches))):
        for i in numbers:
            patch = branch.of(result := branch.lazy_results[i])
            array = outer.adopted(as_array(patch.background, result.dims, outside.__getitem__), set(outside.values()))
            elements = [outside[branch.read(result, region)] for region in patch.regions]
            array = outer.patched(array, [region.with_starts(outside) for region in patch.regions], elements)
            if later := selected.get(i):
                array = outer.adopted(build.select(is_taken(k), array, later), {array, later})
            selected[i] = array
    return selected
