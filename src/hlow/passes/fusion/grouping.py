"""Assign each instruction to the kernels that compute it.

Instructions are visited last to first, so each knows every position at which it is wanted, and by which kernel. It is
then either repeated in those kernels or stored. A kernel runs at the place of its latest result; a stored value may
become one more result of a kernel that runs before all its other users, so no cycle can form.

Repeating is charged twice: for the work that runs, and for the code that is written. A value is written once for each
position and each arm of a choice that wants it. Those copies are bounded, so code is linear in the program.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from itertools import islice
from typing import NamedTuple

from hlow.analysis import dot_fusion, heroes
from hlow.analysis.accesses import Reader, fresh_index
from hlow.analysis.costs import FREE, FUSIBLE, Costs, allows_pieces, size_of
from hlow.indexing import Index, MultiIndex, linearize, maps
from hlow.ir import Computation, Dims, Node, Op
from hlow.llvm.target import Target

_MOST_MEMBERS = 1500
_MOST_DEPTH = 48  # of ops that are not elementwise: the elemental emitter recurses on those
_MOST_INDEX_OPERATIONS = 64  # each reshape and transpose in turn can double them
_MOST_RESULTS = 12
_TINY = 64  # elements; such kernels are merged just to have fewer
# Along a product's columns these would need gathers, and its emitter does not split its loops for them.
_NOT_IN_EPILOGUE = maps.CHOICES | maps.REDUCTIONS | {Op.TRANSPOSE, Op.GATHER, Op.REVERSE}
_TRUNK = object()  # the arm that is outside every choice


@dataclass(eq=False)
class Group:
    """A kernel in the making. It loops over `dims`, and `at` is the position of one trip."""

    place: int
    dims: Dims
    at: MultiIndex
    roots: list[Node] = field(default_factory=list)
    members: set[Node] = field(default_factory=set)
    operands: set[Node] = field(default_factory=set)  # of members, and not themselves members so far
    read: set[Node] = field(default_factory=set)  # the values that it takes an element of
    sources: set[Node] = field(default_factory=set)
    hero: Node | None = None
    has_long_reduction: bool = False
    is_plain: bool = True  # fit to be a product's epilogue
    writes_at: Index | None = None  # the offset that an in-place update writes
    pieces: int = 1  # the most parts of one concatenation; its loop may be cut at each
    common_cost: int = 0  # of the members that every piece needs

    @property
    def takes_results(self) -> bool:
        return (self.hero is None or self.hero.op in heroes.MATMULS) and len(self.roots) < _MOST_RESULTS


class Use(NamedTuple):
    evaluations: float
    depth: int
    arms: frozenset[object] = frozenset([_TRUNK])  # of the choices that want it, which cannot share its code


def _joined(one: Use, other: Use) -> Use:
    return Use(max(one.evaluations, other.evaluations), max(one.depth, other.depth), one.arms | other.arms)


class Grouping(NamedTuple):
    kernels: list[Group]
    others: set[Node]  # the instructions that are still needed and stay outside kernels


def group(computation: Computation, target: Target) -> Grouping:
    return _Grouper(computation, target).run()


def _dims_of(node: Node) -> Dims:
    return next(node.type.leaves()).dims


def _as_result(node: Node, host: Group, uses: dict[tuple[Group, MultiIndex], Use]) -> tuple[MultiIndex, Use]:
    """Where and how a kernel wants a value that it stores, and may use too."""
    use = reduce(_joined, (use for (kernel, _), use in uses.items() if kernel is host), Use(0, 0))
    return maps.reshaped(host.at, host.dims, _dims_of(node)), use._replace(evaluations=size_of(node))


def _is_tangled(at: MultiIndex) -> bool:
    operations = (operation for index in at for operation in index.operations())
    return any(islice(operations, _MOST_INDEX_OPERATIONS, None))


def _unreshaped(node: Node) -> Node:
    return node.operands[0] if node.op is Op.RESHAPE else node


class _Grouper:
    def __init__(self, computation: Computation, target: Target) -> None:
        self.computation, self.target = computation, target
        self.costs, self.reader = Costs(computation), Reader()
        self.groups: list[Group] = []
        self.others: set[Node] = set()
        self.latest: dict[Dims, Group] = {}
        self.uses: dict[Node, dict[tuple[Group, MultiIndex], Use]] = defaultdict(dict)
        self.needed_by: dict[Node, int] = {computation.root: len(computation.nodes)}  # must be in memory by then
        updaters = [node for node in computation.nodes if heroes.is_hero(node)]
        self.updated = {_unreshaped(x) for node in updaters for x in heroes.updated_operands(node)}

    def run(self) -> Grouping:
        for place, node in reversed(list(enumerate(self.computation.nodes))):
            self.visit(node, place, self.uses.pop(node, {}))
        return Grouping(self.groups, self.others)

    def need(self, node: Node, place: int) -> None:
        self.needed_by[node] = min(place, self.needed_by.get(node, place))

    def visit(self, node: Node, place: int, uses: dict[tuple[Group, MultiIndex], Use]) -> None:
        needed = node in self.needed_by
        if not (needed or uses or node.has_effects):
            return  # its users want only other operands, as a slice of a concatenation may
        for kernel, _ in uses:
            kernel.read.add(node)
        if node.op is Op.GET_TUPLE_ELEMENT:
            for (kernel, at), use in uses.items():
                self.add_use(node.operands[0], kernel, at, use)
            if needed:
                self.need(node.operands[0], self.needed_by[node])
        elif node.op not in FUSIBLE and not heroes.is_hero(node):
            self.others.add(node)
            for x in node.operands:
                self.need(x, self.needed_by[node] if node.op is Op.TUPLE else place)
        elif node.op in (Op.RESHAPE, Op.BROADCAST, Op.IOTA):
            self.repeat(node, uses)
            if needed and node.op is Op.RESHAPE:
                self.need(node.operands[0], self.needed_by[node])
            elif needed:
                self.start(node, place)
        elif not needed and self.can_repeat(node, uses):
            self.repeat(node, uses)
        elif host := self.host_for(node, uses):
            host.roots.append(node)
            self.include(node, host, *_as_result(node, host, uses))
        else:
            self.start(node, place)

    # Deciding.

    def can_repeat(self, node: Node, uses: dict[tuple[Group, MultiIndex], Use]) -> bool:
        if not all(self.fits(node, kernel, at, use) for (kernel, at), use in uses.items()):
            return False
        if node.op not in FREE and not self.allows_copies(node, uses.values()):
            return False
        if not node.op.elementwise and any(_is_tangled(at) for _, at in uses):
            return False
        if heroes.is_hero(node) or heroes.is_long_reduction(node):
            return len(uses) <= 1
        evaluations = [use.evaluations for use in uses.values()]
        if node.op in maps.REDUCTIONS:
            return len(uses) <= 1 and sum(evaluations) <= size_of(node)
        return node.op in FREE or self.costs.prefers_repeating(node, evaluations, len({kernel for kernel, _ in uses}))

    def allows_copies(self, node: Node, uses: Iterable[Use]) -> bool:
        return heroes.is_hero(node) or self.costs.allows_copies(node, sum(len(use.arms) for use in uses))

    def fits(self, node: Node, kernel: Group, at: MultiIndex, use: Use) -> bool:
        """Whether the kernel's emitter could compute this element."""
        if len(kernel.members) > _MOST_MEMBERS or use.depth >= _MOST_DEPTH:
            return False
        if not allows_pieces(*self.pieces_with(node, kernel, at, use)):
            return False
        if len(kernel.operands) + len(node.operands) + len(kernel.roots) > self.target.most_operands:
            return False
        if heroes.is_hero(node) or heroes.is_long_reduction(node):
            vacant = kernel.hero is None and not kernel.has_long_reduction and self.is_aligned(node, kernel, at)
            return vacant and (node.op is Op.REDUCE or (node.op in heroes.MATMULS and kernel.is_plain))
        if kernel.hero and kernel.hero.op in heroes.MATMULS and node.op in _NOT_IN_EPILOGUE:
            in_epilogue = any(not index.variables.isdisjoint(loop.variables) for index in at for loop in kernel.at)
            if in_epilogue or not (dot_fusion.is_view(node) or node.op is Op.GATHER):
                return False
        return not self.endangers_update(node, kernel, at)

    def pieces_with(self, node: Node, kernel: Group, at: MultiIndex, use: Use) -> tuple[int, int]:
        """The kernel's `pieces` and `common_cost`, once it computes this element."""
        parts = len(self.reader.reads(node, at)) if node.op is Op.CONCATENATE else 1
        is_common = _TRUNK in use.arms and any(index.terms for index in at)
        return max(kernel.pieces, parts), kernel.common_cost + node.op.row.cost * is_common

    def endangers_update(self, node: Node, kernel: Group, at: MultiIndex) -> bool:
        """Whether reading an array in this kernel could force a copy of it, because something updates it in place."""
        if not any(_unreshaped(x) in self.updated for x in node.operands):
            return False
        ours = [_unreshaped(x) for x in heroes.updated_operands(kernel.hero)] if kernel.hero else []
        for x, position, _ in self.reader.reads(node, at):
            if _unreshaped(x) in ours:
                if linearize(position, x.dims) != kernel.writes_at:
                    return True
            elif _unreshaped(x) in self.updated and 4 * size_of(node) <= x.shape.size:
                return True  # this kernel may have to run after the update
        return False

    def is_aligned(self, node: Node, kernel: Group, at: MultiIndex) -> bool:
        """Whether each trip of the kernel wants the element with that trip's own number."""
        if node.op is Op.LIBRARY_CALL or size_of(node) != math.prod(kernel.dims):  # a routine's results differ in shape
            return False
        return linearize(at, _dims_of(node)) == linearize(kernel.at, kernel.dims)

    def host_for(self, node: Node, uses: dict[tuple[Group, MultiIndex], Use]) -> Group | None:
        """A kernel that can store this value as one more result: its first user, or a sibling."""
        first_user = min((kernel for kernel, _ in uses), key=lambda kernel: kernel.place, default=None)
        deadline = self.needed_by.get(node, math.inf)
        sibling = self.latest.get(_dims_of(node))
        if sibling and size_of(node) > _TINY and sibling.sources.isdisjoint(self.costs.sources.get(node, ())):
            sibling = None
        for kernel in (first_user, None if heroes.is_hero(node) or heroes.is_long_reduction(node) else sibling):
            if kernel is None or not kernel.takes_results or size_of(node) != math.prod(kernel.dims):
                continue
            in_time = kernel.place < deadline and (first_user is None or kernel.place <= first_user.place)
            if in_time and all(self.is_aligned(node, kernel, at) for user, at in uses if user is kernel):
                at, use = _as_result(node, kernel, uses)
                if self.fits(node, kernel, at, use) and self.allows_copies(node, [use]):
                    return kernel
        return None

    # Recording.

    def start(self, node: Node, place: int) -> None:
        in_place = node.op is Op.DYNAMIC_UPDATE_SLICE and heroes.is_hero(node)
        dims = node.operands[1].dims if in_place else _dims_of(node)
        kernel = Group(place, dims, fresh_index(dims), [node])
        self.groups.append(kernel)
        if not heroes.is_hero(node) and node.op is not Op.BROADCAST:
            self.latest[dims] = kernel
        self.include(node, kernel, kernel.at, Use(math.prod(dims), 0))

    def repeat(self, node: Node, uses: dict[tuple[Group, MultiIndex], Use]) -> None:
        for (kernel, at), use in uses.items():
            self.include(node, kernel, at, use)

    def include(self, node: Node, kernel: Group, at: MultiIndex, use: Use) -> None:
        kernel.members.add(node)
        kernel.pieces, kernel.common_cost = self.pieces_with(node, kernel, at, use)
        kernel.operands.discard(node)
        kernel.operands.update(x for x in node.operands if x.op is not Op.CONSTANT or x.shape.size != 1)
        kernel.sources.update(self.costs.sources.get(node, ()))
        if node.op.elementwise:
            for x in node.operands:
                self.add_use(x, kernel, at, use)
        elif heroes.is_hero(node):
            self.include_hero(node, kernel, at)
        else:
            kernel.is_plain &= node.op not in _NOT_IN_EPILOGUE
            kernel.has_long_reduction |= heroes.is_long_reduction(node)
            reads = self.reader.reads(node, at)
            for read in reads:
                branches = node.op in maps.CHOICES and len(reads) > 1 and not read.is_fixed
                arms = frozenset([object() for _ in use.arms]) if branches else use.arms
                self.add_use(read.operand, kernel, read.at, Use(_evaluations(node, read, use), use.depth + 1, arms))

    def include_hero(self, node: Node, kernel: Group, at: MultiIndex) -> None:
        kernel.hero = node
        fused = heroes.fused_operands(node)
        for i, x in enumerate(node.operands):
            if i not in fused:
                self.need(x, kernel.place)
        if node.op is Op.DYNAMIC_UPDATE_SLICE:
            written, reads = self.reader.updated(node, at)
            kernel.writes_at = linearize(written, node.dims)
        else:
            reads = [maps.Choice(node.operands[i], fresh_index(node.operands[i].dims)) for i in fused]
        for x, position, _ in reads:
            self.add_use(x, kernel, position, Use(x.shape.size, 1))

    def add_use(self, node: Node, kernel: Group, at: MultiIndex, use: Use) -> None:
        earlier = self.uses[node].get((kernel, at))
        self.uses[node][kernel, at] = _joined(earlier, use) if earlier else use


def _evaluations(node: Node, read: maps.Choice, use: Use) -> float:
    """How many times an operand's element is computed, if the node's is computed so many times."""
    operand = read.operand
    if read.is_fixed:
        return 1  # it is hoisted out of every loop
    if node.op in maps.REDUCTIONS:
        return use.evaluations * math.prod(maps.reduced_sizes(node))
    is_part = node.op in maps.CHOICES and operand.shape.size < node.shape.size
    if is_part or (node.op is Op.GATHER and operand is node.operands[1]):
        return use.evaluations * operand.shape.size / node.shape.size
    return use.evaluations
