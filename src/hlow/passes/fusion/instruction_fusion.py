"""Instruction fusion: assign each instruction to the kernels that compute it. In XLA: InstructionFusion.

Instructions are visited last to first, so each knows every index at which it is wanted, and by which kernel. Then:

- Producer-consumer fusion: it is duplicated into all those kernels, which rematerialise its elements as they need them.
- Multi-output fusion: or it is stored, as one more result of its first consumer or of a sibling. A kernel runs at the
  place of its latest result, and this one must run before all the other consumers, so no cycle can form.
- Or it is stored by a new kernel. Either way, each consumer that must load it records why, for `explain`.

Duplicating is charged twice: for the work that runs, and for the code that is written. A value is written once for each
index and each arm of a choice that wants it. Those copies are bounded, so code is linear in the program.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import field
from functools import reduce
from itertools import islice

from hlow.analysis import dot_fusion, heroes
from hlow.analysis.accesses import Reader, fresh_index, loop_index
from hlow.analysis.arrays import value_of
from hlow.analysis.cost_model import FREE, FUSIBLE, CostModel, allows_pieces, size_of
from hlow.analysis.updates import is_large, overwritten_by, readers_first, unreshaped
from hlow.indexing import Index, MultiIndex, linearize, maps
from hlow.ir import Computation, Dims, Node, Op
from hlow.ir.fusions import FusionKind
from hlow.ir.records import NamedTuple, dataclass
from hlow.passes.fusion.uses import TRUNK, Use

_MOST_CODE = 1500  # in one kernel, by its ops' costs. LLVM's time is quadratic in a function's length
_MOST_DEPTH = 48  # of ops that are not elementwise: the elemental emitter recurses on those
_MOST_INDEX_OPERATIONS = 64  # each reshape and transpose in turn can double them
_MOST_RESULTS = 12
_MANY_READS = 64  # of each element
_TINY = 64  # elements; such kernels are merged just to have fewer
# Along a matmul's columns these would need gathers, and its emitter does not split its loops for them.
_NOT_IN_EPILOGUE = maps.CHOICES | maps.REDUCTIONS | {Op.TRANSPOSE, Op.GATHER, Op.REVERSE}
_SLICES = (Op.SLICE, Op.DYNAMIC_SLICE)

_NEEDED = "it must be in memory anyway: as a result, or for control flow, a call or another kernel"
_TOO_MUCH_CODE = "one kernel would have too much code"


class FusionPolicy(NamedTuple):
    """What a back end tells the fusion passes about its device."""

    most_operands: int  # arrays that one kernel may read and write
    row_bytes: int  # at most, of the values that pass between a pipeline's stages in one row
    least_shared_bytes: int = 0  # that stages pass on or both read, for a pipeline to be worth having
    small_bytes: int = 0  # of a stage's results, up to which saving a launch matters more than having rows to share
    pipelines_dots: bool = False  # whether a dot may be a stage
    lanes: int = 1  # of a vector; a hero that takes an operand's elements one at a time wastes the others


@dataclass(eq=False)
class Group:
    """A kernel in the making. It loops over `dims`, and `at` is the index of one trip."""

    place: int
    dims: Dims
    at: MultiIndex
    roots: list[Node] = field(default_factory=list)
    members: set[Node] = field(default_factory=set)
    operands: set[Node] = field(default_factory=set)  # of members, and not themselves members so far
    read: set[Node] = field(default_factory=set)  # the values that it takes an element of
    sources: set[Node] = field(default_factory=set)
    why_not_fused: dict[Node, str] = field(default_factory=dict)  # for the instructions whose results it loads
    hero: Node | None = None
    has_long_reduction: bool = False
    is_plain: bool = True  # fit to be a matmul's epilogue
    writes_at: Index | None = None  # the offset that an in-place update writes
    pieces: int = 1  # the most parts of one concatenation; its loop may be cut at each
    code: int = 0  # the cost of the members, each counted once
    common_cost: int = 0  # of the members that every piece needs

    @property
    def kind(self) -> FusionKind:
        if self.hero:
            return FusionKind.OUTPUT if self.hero.op in heroes.MATMULS else FusionKind.CUSTOM
        return FusionKind.INPUT if self.has_long_reduction else FusionKind.LOOP

    @property
    def takes_results(self) -> bool:
        return self.kind is not FusionKind.CUSTOM and len(self.roots) < _MOST_RESULTS


Uses = dict[tuple[Group, MultiIndex], Use]


def group(computation: Computation, policy: FusionPolicy) -> list[Group]:
    grouper = _Grouper(computation, policy)
    for place, node in reversed(list(enumerate(readers_first(computation)))):
        grouper.visit(node, place, grouper.uses.pop(node, {}))
    return grouper.groups


def _name_of(node: Node) -> str:
    return str(node.attrs["name"] if node.op is Op.LIBRARY_CALL else node.op)


def _decides_loops(node: Node) -> bool:
    return heroes.is_hero(node) or heroes.is_long_reduction(node)


def _dims_of(node: Node) -> Dims:
    return next(node.type.leaves()).dims


def _as_result(node: Node, host: Group, uses: Uses) -> tuple[MultiIndex, Use]:
    """Where and how a kernel wants a value that it stores, and may use too."""
    use = reduce(Use.joined, (use for (kernel, _), use in uses.items() if kernel is host), Use(0, 0))
    return maps.reshaped(host.at, host.dims, _dims_of(node)), use._replace(evaluations=size_of(node))


def _is_tangled(at: MultiIndex) -> bool:
    operations = (operation for index in at if not index.is_linear for operation in index.operations())
    return any(islice(operations, _MOST_INDEX_OPERATIONS, None))


def _is_reread(node: Node, uses: Uses) -> bool:
    """Whether it is a transpose that parts neighbours in memory, such as of the vector that a matrix multiplies."""
    if node.op is not Op.TRANSPOSE or node.shape.size <= _TINY or dot_fusion.is_view(node):
        return False
    return any(use.evaluations >= _MANY_READS * node.shape.size for use in uses.values())


def _is_updated_by(kernel: Group, node: Node) -> bool:
    return kernel.hero is not None and node in heroes.updated_operands(kernel.hero)


class _Grouper:
    def __init__(self, computation: Computation, policy: FusionPolicy) -> None:
        self.policy = policy
        self.costs, self.reader = CostModel(computation), Reader()
        self.groups: list[Group] = []
        self.latest: dict[Dims, Group] = {}
        self.uses: dict[Node, Uses] = defaultdict(dict)
        self.needed_by: dict[Node, int] = {computation.root: len(computation.nodes)}  # must be in memory by then
        updaters = [node for node in computation.nodes if heroes.is_hero(node)]
        self.updated = {unreshaped(x) for node in updaters for x in heroes.updated_operands(node)}
        self.updated.update(x for node in computation.nodes for x in overwritten_by(node))
        for node in computation.nodes:  # a small read through a large slice reads the array itself
            if node.op in _SLICES and is_large(node) and unreshaped(node.operands[0]) in self.updated:
                self.updated.add(node)
        self.reads_updated: set[Node] = set()
        for node in computation.nodes if self.updated else ():
            if node in self.updated or (node.op is Op.RESHAPE and node in self.reads_updated):
                self.reads_updated.update(computation.users[node])

    def need(self, node: Node, place: int) -> None:
        self.needed_by[node] = min(place, self.needed_by.get(node, place))

    def visit(self, node: Node, place: int, uses: Uses) -> None:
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
            for kernel, _ in uses:
                kernel.why_not_fused.setdefault(node, f"it comes through the {node.op}")
            for x in node.operands:
                self.need(x, self.needed_by[node] if node.op is Op.TUPLE else place)
        elif node.op in (Op.RESHAPE, Op.BROADCAST, Op.IOTA):
            # An update must take its array as one operand, not also by way of the array that this is made from.
            self.duplicate(node, {use: how for use, how in uses.items() if not _is_updated_by(use[0], node)})
            if needed and node.op is Op.RESHAPE:
                self.need(node.operands[0], self.needed_by[node])
            elif needed:
                self.start(node, place)
        elif needed:
            self.store(node, place, uses, {})
        elif objections := self.objections_to_duplicating(node, uses):
            self.store(node, place, uses, objections)
        else:
            self.duplicate(node, uses)

    # Deciding. An objection is a reason not to fuse, in the words that `explain` shows. In XLA: FusionDecision.

    def objections_to_duplicating(self, node: Node, uses: Uses) -> dict[Group, str]:
        if objections := {k: why for (k, at), use in uses.items() if (why := self.objection(node, k, at, use))}:
            return objections
        why = self.objection_to_cost(node, uses)
        return {kernel: why for kernel, _ in uses} if why else {}

    def objection_to_cost(self, node: Node, uses: Uses) -> str | None:
        if node.op not in FREE and not self.allows_copies(node, uses.values()):
            return "its code would be written too many times"
        if not node.op.elementwise and any(_is_tangled(at) for _, at in uses):
            return "its indices would take too much arithmetic"
        if node.op in FREE:
            return "it would be rearranged each of the many times that it is read" if _is_reread(node, uses) else None
        evaluations = [use.evaluations for use in uses.values()]
        kernels = len({kernel for kernel, _ in uses})
        readers = f"{kernels} kernels read it" if kernels > 1 else "its elements are read many times"
        if _decides_loops(node):
            is_duplicated = len(uses) > 1
        elif node.op in maps.REDUCTIONS:
            if any(use.is_gathered and use.evaluations * self.policy.lanes > size_of(node) for use in uses.values()):
                return f"through a gather, the {node.op} would load an element at a time"
            is_duplicated = len(uses) > 1 or sum(evaluations) > size_of(node)
        elif self.costs.prefers_duplicating(node, evaluations, kernels):
            return None
        else:
            return f"{readers}, and storing it costs less than computing it each time"
        return f"{readers}, and a {node.op} is never repeated" if is_duplicated else None

    def allows_copies(self, node: Node, uses: Iterable[Use]) -> bool:
        return heroes.is_hero(node) or self.costs.allows_copies(node, sum([len(use.arms) for use in uses]))

    def objection(self, node: Node, kernel: Group, at: MultiIndex, use: Use) -> str | None:
        """Why the kernel's emitter could not compute this element."""
        if heroes.is_hero(node) and node.op not in heroes.MATMULS:
            return f"nothing fuses after the {_name_of(node)}"
        if kernel.code > _MOST_CODE or use.depth >= _MOST_DEPTH:
            return _TOO_MUCH_CODE
        if (kernel.pieces > 1 or node.op is Op.CONCATENATE) and not allows_pieces(
            *self.pieces_with(node, kernel, at, use)
        ):
            return _TOO_MUCH_CODE
        if len(kernel.operands) + len(node.operands) + len(kernel.roots) > self.policy.most_operands:
            return "one kernel would have too many operands"
        if _decides_loops(node):
            return self.objection_to_loops(node, kernel, at, use)
        if kernel.hero and kernel.hero.op in heroes.MATMULS and node.op in _NOT_IN_EPILOGUE:
            if any(not index.variables.isdisjoint(loop.variables) for index in at for loop in kernel.at):
                return f"a {kernel.hero.op}'s epilogue cannot hold a {node.op}"
            if not (dot_fusion.is_view(node) or node.op is Op.GATHER):
                return f"a {kernel.hero.op} cannot read through this {node.op}"
        return "an update in place would then need a copy" if self.endangers_update(node, kernel, at, use) else None

    def objection_to_loops(self, node: Node, kernel: Group, at: MultiIndex, use: Use) -> str | None:
        """Why a matmul or a long reduction could not take over the kernel's loops."""
        if kernel.kind is not FusionKind.LOOP:
            own = _name_of(kernel.hero) if kernel.hero else Op.REDUCE
            return f"the {own} needs loops of its own, as does the {node.op} before it"
        if not self.is_aligned(node, kernel, at):
            return f"a {node.op}'s result is read through a {use.through or Op.RESHAPE}, not once for each element"
        if node.op in heroes.MATMULS and not kernel.is_plain:
            return f"its reader rearranges or reduces an array, which a {node.op}'s epilogue cannot do"
        return None

    def pieces_with(self, node: Node, kernel: Group, at: MultiIndex, use: Use) -> tuple[int, int]:
        """The kernel's `pieces` and `common_cost`, once it computes this element."""
        parts = len(self.reader.reads(node, at)) if node.op is Op.CONCATENATE else 1
        cost = node.op.row.cost
        is_common = cost and TRUNK in use.arms and any(index.terms for index in at)
        return max(kernel.pieces, parts), kernel.common_cost + (cost if is_common else 0)

    def endangers_update(self, node: Node, kernel: Group, at: MultiIndex, use: Use) -> bool:
        """Whether reading an array in this kernel could force a copy of it, because something updates it in place."""
        if node not in self.reads_updated:
            return False
        ours = [unreshaped(x) for x in heroes.updated_operands(kernel.hero)] if kernel.hero else []
        is_cut_later = node.op in _SLICES and is_large(node) and 4 * use.evaluations <= size_of(node)
        for x, index, _ in self.reader.reads(node, at):
            if unreshaped(x) in ours:
                if not _is_updated_by(kernel, x) or linearize(index, x.dims) != kernel.writes_at:
                    return True
            elif unreshaped(x) in self.updated and 4 * size_of(node) <= x.shape.size and not is_cut_later:
                return True  # this kernel may have to run after the update
        return False

    def is_aligned(self, node: Node, kernel: Group, at: MultiIndex) -> bool:
        """Whether each trip of the kernel wants the element with that trip's own number."""
        if node.op is Op.LIBRARY_CALL or size_of(node) != math.prod(kernel.dims):
            return False  # a library call's results differ in shape
        return linearize(at, _dims_of(node)) == linearize(kernel.at, kernel.dims)

    def host_for(self, node: Node, uses: Uses) -> Group | None:
        """Multi-output fusion: a kernel that can store this value as one more result. Its first user, or a sibling."""
        first_user = min((kernel for kernel, _ in uses), key=lambda kernel: kernel.place, default=None)
        deadline = self.needed_by.get(node, math.inf)
        sibling = self.latest.get(_dims_of(node))
        if sibling and size_of(node) > _TINY and sibling.sources.isdisjoint(self.costs.sources.get(node, ())):
            sibling = None
        for kernel in (first_user, None if _decides_loops(node) else sibling):
            if kernel is None or not kernel.takes_results or size_of(node) != math.prod(kernel.dims):
                continue
            in_time = kernel.place < deadline and (first_user is None or kernel.place <= first_user.place)
            if in_time and all(self.is_aligned(node, kernel, at) for user, at in uses if user is kernel):
                at, use = _as_result(node, kernel, uses)
                if not self.objection(node, kernel, at, use) and self.allows_copies(node, [use]):
                    return kernel
        return None

    # Recording.

    def store(self, node: Node, place: int, uses: Uses, objections: dict[Group, str]) -> None:
        for kernel, _ in uses:
            kernel.why_not_fused.setdefault(node, objections.get(kernel, _NEEDED))
        if host := self.host_for(node, uses):
            host.roots.append(node)
            self.include(node, host, *_as_result(node, host, uses))
        else:
            self.start(node, place)

    def start(self, node: Node, place: int) -> None:
        in_place = node.op is Op.DYNAMIC_UPDATE_SLICE and heroes.is_hero(node)
        dims = node.operands[1].dims if in_place else _dims_of(node)
        kernel = Group(place, dims, loop_index(dims), [node])
        self.groups.append(kernel)
        if not heroes.is_hero(node) and node.op is not Op.BROADCAST:
            self.latest[dims] = kernel
        self.include(node, kernel, kernel.at, Use(math.prod(dims), 0))

    def duplicate(self, node: Node, uses: Uses) -> None:
        for (kernel, at), use in uses.items():
            self.include(node, kernel, at, use)

    def include(self, node: Node, kernel: Group, at: MultiIndex, use: Use) -> None:
        kernel.code += 0 if node in kernel.members else max(node.op.row.cost, 1)
        kernel.members.add(node)
        kernel.pieces, kernel.common_cost = self.pieces_with(node, kernel, at, use)
        kernel.operands.discard(node)
        kernel.operands.update([x for x in node.operands if x.op is not Op.CONSTANT or x.shape.size != 1])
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
                self.add_use(read.operand, kernel, read.at, use.passed_on(node, read, is_one_of_several=len(reads) > 1))

    def include_hero(self, node: Node, kernel: Group, at: MultiIndex) -> None:
        kernel.hero = node
        unfused = heroes.unfused_operands(node)
        verb = "updates it in" if heroes.updated_operands(node) else "reads it from"
        for x in (node.operands[i] for i in unfused):
            self.need(x, kernel.place)
            kernel.why_not_fused[value_of(x).node] = f"the {_name_of(node)} {verb} memory"
        if node.op is Op.DYNAMIC_UPDATE_SLICE:
            written, reads = self.reader.updated(node, at)
            kernel.writes_at = linearize(written, node.dims)
        else:
            reads = [maps.Choice(x, fresh_index(x.dims)) for i, x in enumerate(node.operands) if i not in unfused]
        for x, index, _ in reads:
            if self.costs.is_worth_vectorising(x) and 2 * heroes.run_length(node, x) <= self.policy.lanes:
                self.need(x, kernel.place)
                kernel.why_not_fused[value_of(x).node] = f"the {node.op} would compute it an element at a time"
            self.add_use(x, kernel, index, Use(heroes.elements_read(node, x), 1))

    def add_use(self, node: Node, kernel: Group, at: MultiIndex, use: Use) -> None:
        uses = self.uses[node]
        if (earlier := uses.setdefault((kernel, at), use)) is not use:
            uses[kernel, at] = earlier.joined(use)
