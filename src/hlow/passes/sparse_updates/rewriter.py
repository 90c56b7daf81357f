"""Rewriting a loop's body, or a branch inside one, from top to bottom."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from hlow.analysis.updates import is_large, readers_first, unreshaped
from hlow.ir import Computation, Node, Op, Shape, build
from hlow.ir.records import NamedTuple
from hlow.ir.rewrite import Rebuilder
from hlow.passes.sparse_updates.backgrounds import arrays_of
from hlow.passes.sparse_updates.commits import UPDATES, Commits
from hlow.passes.sparse_updates.negative_zeros import NegativeZeros
from hlow.passes.sparse_updates.patches import Update
from hlow.passes.sparse_updates.regions import Region, are_small

_READS = (Op.SLICE, Op.DYNAMIC_SLICE, Op.GATHER)
_DEEPEST_RETRIED = 5  # levels of calls; each that is tried twice doubles the time spent on those inside it


class Setting(NamedTuple):
    """What a computation's caller knows."""

    zeros: NegativeZeros
    visit_call: Callable[[Rewriter, Node, Node], Node]  # given an old loop or switch, and that on its new operands
    kept: Sequence[Node] = ()  # the parameters that stay the bases of all that is made from them
    state: int | None = None  # for a loop's body, how many parameters it may overwrite


def can_retry(computation: Computation) -> bool:
    return computation.extent[0] <= _DEEPEST_RETRIED


def rewritten(old: Computation, setting: Setting, *, stays_lazy: bool = False) -> Rewriter:
    """A second try leaves alone the values that were lazy in vain, since a pass over all of them was made anyway.

    Or it keeps the parameters whose -0 could not be tracked. If the caller takes lazy results, it `stays_lazy`.
    """
    first = Rewriter(old, setting)
    if not can_retry(old):
        return first
    if is_spent := not stays_lazy and any(x in first.lazy and not first.lazy[x].base for x in first.lazy_results):
        first.results()
    if first.unswept:
        return Rewriter(old, setting._replace(kept=[*setting.kept, *first.unswept]))
    return Rewriter(old, setting, wasted) if (wasted := first.wasted()) or is_spent else first


def with_parameters(name: str, parameters: Sequence[Node], root: Node, effects: Sequence[Node]) -> Computation:
    """A computation, with its parameters numbered afresh."""
    numbered = [build.parameter(i, x.type, x.origin) for i, x in enumerate(parameters)]
    old = Computation(name, parameters, root, effects)
    new = build.substitute(old, dict(zip(parameters, numbered)))
    return Computation(name, numbered, new[root], [new[x] for x in old.effects])


class Rewriter(Commits):
    """A computation's values, of which the results are still lazy. The `eager` ones among the old are never lazy."""

    def __init__(self, old: Computation, setting: Setting, eager: Collection[Node] = ()) -> None:
        super().__init__(setting.zeros, () if setting.state is None else old.parameters[setting.state :])
        self.old, self.setting, self.eager, self.new = old, setting, eager, Rebuilder(old)
        self.calls: dict[Node, Node] = {}  # the loops and switches that now stand behind a tuple
        self.bases: dict[Node, set[Node]] = {}  # for each old value, the arrays that it is still made from
        self.only_read: set[Node] = set()  # the old values of which only small parts are wanted
        for node in reversed(old.nodes):
            is_plain = is_large(node) and (node.op.elementwise or node.op in (Op.RESHAPE, Op.TRANSPOSE))
            if is_plain and all(x in self.only_read or self._is_small_read(x, node) for x in old.users[node]):
                self.only_read.add(node)
        self.written_back = self._written_back()
        self.uses_left.update(setting.kept)
        small = {x for x in old.nodes if isinstance(x.type, Shape) and not is_large(x)}
        for node in readers_first(old):
            if node in small and small.issuperset(node.operands):  # as most are, and they have no part in a patch
                self.new[node], self.bases[node] = node.with_operands_from(self.new), set()
            else:
                self._step(node)
        self.uses_left.subtract(setting.kept)
        self.lazy_results = [self.new[x] for x in old.results]

    def _is_small_read(self, node: Node, array: Node) -> bool:
        access = self.accesses.of(node) if node.op in _READS and array not in node.operands[1:] else None
        return access is not None and are_small([access.region], array)

    def _written_back(self) -> dict[Node, Node]:
        """For each update that fills the place of a large slice of the same array, as `x[i][j] = y` does: the slice."""

        def places(*ops: Op) -> dict[tuple[Node, Region], Node]:
            found = ((x, self.accesses.of(x)) for x in self.old.nodes if x.op in ops and is_large(x))
            return {(x.operands[0], access.region): x for x, access in found if access}

        slices, updates = places(Op.SLICE, Op.DYNAMIC_SLICE), places(Op.DYNAMIC_UPDATE_SLICE)
        return {update: slices[place] for place, update in updates.items() if place in slices}

    def _step(self, old: Node) -> None:
        used = [base for x in old.operands for base in self.bases[x]]
        self.uses_left.subtract(used)
        node, bases = self.new.on_new_operands(old), set(used)
        if old.op in (Op.LOOP, Op.SWITCH):
            node = self.setting.visit_call(self, old, node)
        elif old is not self.old.root and old.op is not Op.GET_TUPLE_ELEMENT:
            node = self._visit(old, node, is_changing=not bases <= self.read_only)
        if (patch := self.lazy.get(node)) and patch.base and patch.regions and not self.uses_left[patch.base]:
            node = self.rebase(node)
        if node not in self.lazy and node.op is not Op.TUPLE:
            bases = {unreshaped(node)} if is_large(node) else set()
        elif old.op is Op.GET_TUPLE_ELEMENT:
            bases = set(arrays_of(self.lazy[node].background))
        self.new[old], self.bases[old] = node, bases
        self.uses_left.update(dict.fromkeys(bases, len(self.old.users[old])))
        if old in self.written_back.values():
            self.uses_left[node] += 1  # so that its updates stay lazy

    def _visit(self, old: Node, node: Node, *, is_changing: bool) -> Node:
        if parts := self._separated(node):
            return build.tuple_of(self._visit(old, x, is_changing=is_changing) for x in parts)
        if old in self.written_back and (patched := self._through_slice(node, self.new[self.written_back[old]])):
            return patched
        if node.op in (*_READS, *UPDATES, Op.PAD):
            node = self.on_whole_operands(node, first=0 if node.op is Op.PAD else 1)
        if node.op in _READS and (array := node.operands[0]) in self.lazy:
            access = self.accesses.of(node)
            if access and are_small([access.region], array):
                return access.as_own(self.read(array, access.region))
        if old not in self.eager and self.define(node):
            return node
        return node if is_changing and old in self.only_read and self.defer(node) else self.on_whole_operands(node)

    def _through_slice(self, update: Node, original: Node) -> Node | None:
        """If the update puts back a patch of the `original` slice, just that patch's regions."""
        (array, new), access = update.operands[:2], self.accesses.of(update)
        if not access or self.of(new).base is not original:
            return None
        regions = [self.reshaped(x, new.dims) for x in self.of(new).regions]
        return self.patched(array, [x.within(access.region) for x in regions], [self.read(new, x) for x in regions])

    def _separated(self, node: Node) -> list[Node]:
        """A scatter for each array of a variadic one that cannot work in place, such as a complex array's two parts."""
        count = len(node.operands) // 2
        if node.op is not Op.SCATTER or count == 1 or not is_large(first := node.operands[0]):
            return []
        if self.of(first).base and not self.is_still_needed(first):
            return []
        combiner, parts = node.attrs["to_apply"], []
        for i, result in enumerate(combiner.results):
            own = with_parameters(combiner.name, combiner.parameters[i::count], result, ())
            if sum(x.op is Op.PARAMETER for x in own.nodes) > len(own.parameters):
                return []
            operands = node.operands[i], node.operands[count], node.operands[count + 1 + i]
            parts.append(Node(Op.SCATTER, operands, {**node.attrs, "to_apply": own}, operands[0].type, node.origin))
        access = self.accesses.of(parts[0])
        return parts if access and are_small([access.region], first) else []

    def results(self) -> list[Node]:
        replaced = () if self.setting.state is None else self.old.parameters
        return [self.whole(x, *replaced[i : i + 1]) for i, x in enumerate(self.lazy_results)]

    def effects(self) -> list[Node]:
        return [self.calls.get(x) or self.new[x] for x in self.old.effects]

    def is_unchanged(self, results: Sequence[Node]) -> bool:
        return tuple(results) == self.old.results and self.effects() == self.old.effects

    def wasted(self) -> set[Node]:
        read = {node for node, _ in self.reads}
        return {old for old, x in self.new.items() if x in self.dense and (x in read or old.op is Op.GET_TUPLE_ELEMENT)}

    def may_be_lazy(self, call: Node) -> list[int]:
        """The numbers of some of an old call's results."""
        users = self.old.users[call] if all(map(can_retry, call.callees)) else []
        return sorted(x.attrs["index"] for x in users if is_large(x) and x not in self.eager)

    def can_lend(self, node: Node) -> bool:
        base = self.of(node).base
        return base is not None and base not in self.read_only

    def is_still_needed(self, node: Node) -> bool:
        return any(self.uses_left[x] for x in arrays_of(self.of(node).background))

    def patched(self, array: Node, regions: Sequence[Region], elements: Sequence[Node]) -> Node:
        """A new lazy value."""
        for region, each in zip(regions, elements):
            below = self.adopted(build.reshape(array, region.dims), {array})
            if not self.define(written := region.write(below, each), Update(below, region, each)):
                self.dense.add(written)
            array = self.adopted(build.reshape(written, array.dims), {written})
        return array

    def adopted(self, node: Node, inputs: Collection[Node]) -> Node:
        """Make lazy the instructions between some values and a new one."""
        if node not in inputs and is_large(node) and node.op is not Op.BROADCAST:
            for x in node.operands:
                self.adopted(x, inputs)
            if not self.define(node) and node.op is not Op.RESHAPE:
                self.dense.add(node)
        return node
