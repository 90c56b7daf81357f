"""Patches: large values that are a known background but for a few small regions, and reading from them lazily."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from hlow.analysis.splats import splat_value
from hlow.analysis.updates import is_large, unreshaped
from hlow.ir import DType, Node, Op, Shape, build
from hlow.ir.records import dataclass
from hlow.ir.shapes import inverse_permutation
from hlow.passes.sparse_updates import backgrounds
from hlow.passes.sparse_updates.backgrounds import Background, Choice, Constant, View, arrays_of
from hlow.passes.sparse_updates.memory import Memory
from hlow.passes.sparse_updates.negative_zeros import NegativeZeros
from hlow.passes.sparse_updates.regions import Accesses, Region, are_small, one_hot_region

_MOST_REGIONS = 16  # of one value; each may be read through all of the others
_MOST_DEPTH = 64  # of the instructions that a read goes through
_MOST_CASES = 8  # of a vmapped switch, whose predicates are known to exclude each other


@dataclass(frozen=True)
class Update:
    """How a value comes from `array`. Its region takes the `elements`, or else the `scatter`'s updates."""

    array: Node
    region: Region
    elements: Node
    scatter: Node | None = None

    def applied_to(self, array: Node) -> Node:
        if self.scatter:
            return self.scatter.with_operands([array, *self.scatter.operands[1:]])
        return self.region.write(array, self.elements)


@dataclass(frozen=True)
class Patch:
    background: Background
    regions: tuple[Region, ...] = ()
    depth: int = 0
    update: Update | None = None

    @property
    def base(self) -> Node | None:
        """The array that the background is, if it is just that."""
        tree = self.background
        return tree.array if isinstance(tree, View) and tree.is_whole and not tree.adds_zero else None


class Patches:
    """The lazy values of one computation: ordinary instructions that are not yet known to be needed whole."""

    def __init__(self, zeros: NegativeZeros) -> None:
        self.zeros, self.memory, self.accesses = zeros, Memory(), Accesses()
        self.lazy: dict[Node, Patch] = {}
        self.reads: dict[tuple[Node, Region], Node] = {}
        self.reshaped = cache(Region.reshaped)
        self.known_cases: dict[Node, Background | None] = {}

    def of(self, node: Node) -> Patch:
        if patch := self.lazy.get(node):
            return patch
        node = unreshaped(node)
        if (value := splat_value(node)) is not None:
            return Patch(Constant.of(value, node.dtype))
        if node.op is Op.BROADCAST and node.operands[0].shape.size < node.shape.size:
            return Patch(backgrounds.moved(View.of(node.operands[0]), node) or View.of(node))
        return Patch(View.of(node))

    def define(self, node: Node, update: Update | None = None) -> bool:
        """Make the value lazy, if it is a patch."""
        if not is_large(node):
            return False
        update = update or self._update_of(node)
        patch = self._updated(update) if update else self._derived(node)
        if patch is None or patch.depth > _MOST_DEPTH or not is_sparse(patch.regions, node):
            return False
        self.lazy[node] = patch
        return True

    def defer(self, node: Node) -> bool:
        """Make an elementwise op or a move lazy whatever its background, since it will only be read from."""
        depth = 1 + max(self.of(x).depth for x in node.operands)
        if depth <= _MOST_DEPTH and node.op is not Op.RESHAPE:
            self.lazy[node] = Patch(View.of(node), depth=depth)
        return node in self.lazy

    def _update_of(self, node: Node) -> Update | None:
        if node.op in (Op.DYNAMIC_UPDATE_SLICE, Op.SCATTER) and (access := self.accesses.of(node)):
            scatter = node if node.op is Op.SCATTER else None
            return Update(
                node.operands[0], access.region, access.as_elements(node.operands[2 if scatter else 1]), scatter
            )
        if node.op is Op.PAD and all(low >= 0 and high >= 0 for low, high, _ in node.attrs["padding"]):
            (x, value), padding = node.operands, node.attrs["padding"]
            elements = build.pad(x, value, [(0, 0, interior) for _, _, interior in padding])
            region = Region.of(node.dims, elements.dims, [low for low, _, _ in padding])
            return Update(build.broadcast(value, node.dims), region, elements)
        return None

    def _updated(self, update: Update) -> Patch:
        below = self.of(update.array)
        return Patch(below.background, _union([below.regions, [update.region]]), below.depth + 1, update)

    def _derived(self, node: Node) -> Patch | None:
        if marked := one_hot_region(node):
            return Patch(Constant.of(marked[1], DType.PRED), (marked[0],))
        if not (
            node.op.elementwise or node.op is Op.TRANSPOSE or (node.op is Op.RESHAPE and node.operands[0] in self.lazy)
        ):
            return None
        operands = [self.of(x) for x in node.operands]
        regions, trees = _union([x.regions for x in operands]), [x.background for x in operands]
        tree: Background | None = trees[0]
        if node.op is Op.TRANSPOSE:
            tree, dims = backgrounds.moved(trees[0], node), node.operands[0].dims
            regions = tuple(self.reshaped(x, dims).transposed(node.attrs["dimensions"]) for x in regions)
        elif node.op.elementwise:
            if node.op is Op.SELECT and node.operands[0] not in self.lazy:
                trees[0] = self.cases(node.operands[0]) or trees[0]
            tree = backgrounds.applied(node, trees, self.zeros.ignore_adding_zero)
        if tree is None or len(set(filter(is_large, arrays_of(tree)))) > 1:
            return None
        return Patch(tree, regions, 1 + max(x.depth for x in operands))

    def cases(self, node: Node) -> Background | None:
        """A value as a choice among constants, which shows how the predicates of a vmapped conditional are related."""
        chain = [node]
        while chain[-1] not in self.known_cases and (x := _sole_source(chain[-1])) and x not in self.lazy:
            chain.append(x)
        tree = self.known_cases.get(chain[-1])
        for each in reversed(chain):
            if each not in self.known_cases:
                if tree and each.op is Op.BROADCAST:
                    tree = backgrounds.moved(tree, each)
                elif tree and each.op.elementwise:
                    trees = [tree if splat_value(x) is None else self.of(x).background for x in each.operands]
                    tree = backgrounds.applied(each, trees, self.zeros.ignore_adding_zero)
                tree = self.known_cases[each] = tree or _own_cases(each)
        return tree

    def read(self, node: Node, region: Region) -> Node:
        """A region's elements, computed from just those of the operands."""
        if (node, region) not in self.reads:
            self.reads[node, region] = build.reshape(self._read(node, region), region.batch + region.sizes)
        return self.reads[node, region]

    def _read(self, node: Node, region: Region) -> Node:
        patch = self.lazy.get(node)
        if patch is None or not patch.depth:
            return region.read(self.memory.fetch(node))
        if patch.base and (array := self.memory.holding(patch.base, node)):
            return region.read(array)
        if patch.update:
            return self._read_update(node, patch.update, self.reshaped(region, patch.update.region.dims))
        if node.op is Op.RESHAPE:
            return self.read(node.operands[0], region)
        if node.op is Op.TRANSPOSE:
            order, rank = node.attrs["dimensions"], len((region := self.reshaped(region, node.dims)).batch)
            elements = self.read(node.operands[0], region.transposed(inverse_permutation(order)))
            return build.transpose(elements, [*range(rank), *(rank + d for d in order)])
        operands = tuple(self.read(x, region) for x in node.operands)
        elements = Node(node.op, operands, node.attrs, Shape(node.dtype, operands[0].dims), node.origin)
        return _fenced(elements) if node.op is Op.MULTIPLY else elements

    def _read_update(self, node: Node, update: Update, region: Region) -> Node:
        written = update.elements if not update.scatter else self._scattered(update, update.scatter)
        if written and region == update.region:
            return _fenced(written)
        below = self.read(update.array, region)
        if written and region.can_overlay(update.region):
            return region.overlay(below, update.region, _fenced(written))
        # Windows that may meet are applied in order, in an array whose other elements do not matter.
        workspace = self.memory.scratch(node.shape, None)
        array = update.applied_to(region.write(self.memory.fetch(workspace), below))
        self.memory.current[workspace] = array
        return region.read(array)

    def _scattered(self, update: Update, scatter: Node) -> Node | None:
        """What a scatter leaves in its region, if that is elementwise."""
        if not update.region.is_disjoint:
            return None
        old = self.read(update.array, update.region)
        new = build.inline_elementwise(scatter.attrs["to_apply"], [old, _fenced(update.elements)])
        return build.select(update.region.fits(), new[0], old) if new else None


def is_sparse(regions: Sequence[Region], array: Node) -> bool:
    return len(regions) <= _MOST_REGIONS and are_small(regions, array)


def _union(groups: Sequence[Sequence[Region]]) -> tuple[Region, ...]:
    return tuple(dict.fromkeys(region for group in groups for region in group))


def _fenced(x: Node) -> Node:
    """A value that was stored was rounded, so it must not become part of an FMA."""
    return x.apply(Op.ARITHMETIC_FENCE) if x.dtype in (DType.F32, DType.F64) and splat_value(x) is None else x


def _sole_source(node: Node) -> Node | None:
    varying = [x for x in node.operands if splat_value(x) is None]
    is_plain = node.op.elementwise or node.op in (Op.RESHAPE, Op.BROADCAST)
    return varying[0] if is_plain and len(varying) == 1 and not varying[0].dtype.is_float else None


def _own_cases(node: Node) -> Background | None:
    if node.dtype is DType.PRED:
        return backgrounds.as_choice(View.of(node))
    match node:
        case Node(Op.MINIMUM, [Node(Op.MAXIMUM, [_, low]), high]) if node.dtype.is_integer and splat_value(low) == 0:
            if (last := splat_value(high)) is not None and 0 <= last < _MOST_CASES:
                tree: Background = Constant.of(last, node.dtype)
                for case in reversed(range(int(last))):
                    tree = Choice(View.of(node.eq(case)), Constant.of(case, node.dtype), tree)
                return tree
    return None
