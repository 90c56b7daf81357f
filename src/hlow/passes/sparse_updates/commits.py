"""Committing a lazy value: making all of it, at the cost of its regions, in the memory of its background's array."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from hlow.analysis.updates import is_large
from hlow.decompositions.floats import is_negative_zero
from hlow.ir import DType, Node, Op, Shape, build, make
from hlow.ir.records import NamedTuple
from hlow.passes.sparse_updates.backgrounds import Constant, Leaf, View, as_array, conditions, folded, laid_out, leaves
from hlow.passes.sparse_updates.memory import GAINED, Scratch
from hlow.passes.sparse_updates.negative_zeros import NegativeZeros, has_negative_zero
from hlow.passes.sparse_updates.patches import Patches
from hlow.passes.sparse_updates.regions import Region

UPDATES = (Op.DYNAMIC_UPDATE_SLICE, Op.SCATTER)
_STORED = (Op.PARAMETER, Op.GET_TUPLE_ELEMENT, *UPDATES)


class State(NamedTuple):
    """State that a loop has gained."""

    initial: Node
    parameter: Node
    result: Node


class Commits(Patches):
    def __init__(self, zeros: NegativeZeros, read_only: Sequence[Node]) -> None:
        super().__init__(zeros)
        self.read_only = set(read_only)
        self.uses_left = Counter(read_only)  # of each base and the lazy values that are made from it
        self.made: dict[Node, Node] = {}  # the lazy values that have memory of their own
        self.dense: set[Node] = set()  # those among them that took a pass over the whole array
        self.unswept: set[Node] = set()  # the parameters whose -0 could not be tracked from their results
        self.state: list[State] = []

    def whole(self, node: Node, replaced: Node | None = None) -> Node:
        """All of a value. If it is a loop's result, `replaced` is the parameter that it is for."""
        patch = self.lazy.get(node)
        if patch is None:
            return self.memory.fetch(node)
        if node.op is Op.RESHAPE:
            source = self.whole(node.operands[0], replaced)
            return node if source is node.operands[0] else build.reshape(source, node.dims)
        if patch.base and patch.base is not node and node not in self.made:
            return self.memory.holding(patch.base, node) or self._commit(node, patch.base)
        if node not in self.made:
            self.made[node] = self._commit_with_background(node, replaced) or self._as_written(node)
        return self.made[node]

    def on_whole_operands(self, node: Node, first: int = 0) -> Node:
        operands = (*node.operands[:first], *map(self.whole, node.operands[first:]))
        return node if operands == node.operands else node.with_operands(operands)

    def _as_written(self, node: Node) -> Node:
        self.dense.add(node)
        return self.on_whole_operands(node)

    def _commit(self, node: Node, base: Node) -> Node:
        patch = self.lazy[node]
        if patch.update:
            regions: Sequence[Region] = [patch.update.region]
            before = self.whole(patch.update.array)
            array = node if before is node.operands[0] else node.with_operands([before, *node.operands[1:]])
        else:
            regions, elements = patch.regions, [self.read(node, region) for region in patch.regions]
            before = build.reshape(self.memory.fetch(base), node.dims)
            array = _written(before, regions, elements)
        if base in self.read_only:
            self.made[node] = array
        else:
            self.memory.overwrite(base, before, regions, node, array)
        return array

    def rebase(self, node: Node) -> Node:
        """Commit a value that is the last use of its base, so that later values start afresh from it."""
        array = self.whole(node)
        self.lazy.pop(array, None)
        return array

    def _commit_with_background(self, node: Node, replaced: Node | None) -> Node | None:
        """Commit a value whose background is mostly its base. A pass over all of it is made only on the other trips.

        Adding 0 needs that pass only while the array may hold a -0, which the loop keeps a flag for. Under `vmap` the
        conditions are vectors, and so is the flag.
        """
        regions, tree = self.lazy[node].regions, self.lazy[node].background
        views, tests = [x for x in leaves(tree) if isinstance(x, View)], list(dict.fromkeys(conditions(tree)))
        spread = {x.strides: x.array.shape.size for x in tests if x.array.shape.size > 1}
        if not views or len(spread) > 1 or any(4 * n > node.shape.size for n in spread.values()):
            return None
        base, flags = views[0].array, Shape(DType.PRED, tuple(spread.values()))
        if base.op not in _STORED or self.uses_left[base] or not all(x.is_whole and is_large(x.array) for x in views):
            return None
        fills = [x.value for x in leaves(tree) if isinstance(x, Constant)]
        can_track = any(x.adds_zero for x in views) and not any(map(has_negative_zero, fills))
        is_tracked, is_updated = can_track and base is replaced, regions or base.op in UPDATES
        if replaced and can_track and not is_tracked:
            self.unswept.add(replaced)
        if not is_tracked and (all(x.adds_zero for x in views) or not is_updated):
            return None

        def where(holds: Callable[[Leaf], bool]) -> Node:
            return folded(tree, lambda x: build.full(flags, holds(x)), lambda x: _flattened(x.array, flags))

        elements = [self.read(node, region) for region in regions]
        suspect = build.parameter(GAINED, flags) if is_tracked else build.full(flags, True)
        adds_zero = where(lambda x: isinstance(x, View) and x.adds_zero)
        is_needed = any_of(where(lambda x: isinstance(x, Constant)) | (adds_zero & suspect))
        arrays = list(dict.fromkeys([base, *(x.array for x in tests)]))
        array = _if(
            is_needed,
            lambda *inside: as_array(tree, base.dims, dict(zip(arrays, inside)).__getitem__),
            [self.memory.fetch(x) for x in arrays],
        )
        if is_tracked:
            following = left = suspect & ~adds_zero
            covered = laid_out(left, next(iter(spread), ()), node.dims)
            for region, written in zip(regions, elements):
                following |= any_of(is_negative_zero(written) & ~region.read(covered))
            self.state.append(State(build.full(flags, True), suspect, following))
        return _written(build.reshape(array, node.dims), regions, elements)


class Loans:
    """The arrays that one loop or switch borrows, to give each back as it was."""

    def __init__(self, values: Commits) -> None:
        self.values, self.memory = values, values.memory
        self.taken: Counter[tuple[Shape, Constant | None]] = Counter()
        self.returns: list[Callable[[Node], None]] = []

    def of(self, node: Node) -> Node:
        patch = self.values.of(node)
        if isinstance(patch.background, Constant):
            base, elements = (
                self._scratch(node.shape, patch.background),
                [self.values.read(node, x) for x in patch.regions],
            )
            array = _written(before := self.memory.fetch(base), patch.regions, elements)
            self.memory.overwrite(base, before, patch.regions, node, array)
        else:
            assert patch.base
            base, array = patch.base, self.values.whole(node)
        self.returns.append(self.memory.lend(base))
        return array

    def of_scratch(self, scratch: Scratch) -> Node:
        return self.of(self._scratch(scratch.shape, scratch.fill))

    def _scratch(self, shape: Shape, fill: Constant | None) -> Node:
        self.taken[shape, fill] += 1
        return self.memory.scratch(shape, fill, self.taken[shape, fill] - 1)

    def take_back(self, arrays: Sequence[Node]) -> None:
        for take_back, array in zip(self.returns, arrays, strict=True):
            take_back(array)


def _written(array: Node, regions: Sequence[Region], elements: Sequence[Node]) -> Node:
    for region, each in zip(regions, elements):
        array = region.write(array, each)
    return array


def _flattened(condition: Node, flags: Shape) -> Node:
    if condition.shape.size > 1:
        return build.reshape(condition, flags.dims)
    return build.broadcast(build.reshape(condition, ()), flags.dims)


def any_of(x: Node) -> Node:
    return build.reduce(Op.OR, x, range(len(x.dims))) if x.dims else x


def _if(condition: Node, change: Callable[..., Node], operands: Sequence[Node]) -> Node:
    """The first operand, changed only if the condition holds."""
    shapes = [x.shape for x in operands]
    branches = [
        build.trace("keep", shapes, lambda *xs: xs[:1]),
        build.trace("sweep", shapes, lambda *xs: [change(*xs)]),
    ]
    switch = make(Op.SWITCH, build.convert(condition, DType.S32), *operands, branch_computations=branches)
    return build.element(switch, 0)
