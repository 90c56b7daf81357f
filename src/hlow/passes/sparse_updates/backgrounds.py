"""Backgrounds: what a large value is, away from the few regions that were updated.

A background is a decision tree. Its conditions are opaque arrays of booleans, and each leaf is a constant or another
array. Folding elementwise ops into it shows, for example, that `select(p, x, 0) + select(p, 0, x)` is `x + 0`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from hlow.decompositions.floats import is_negative_zero
from hlow.interpreter import evaluate_node
from hlow.ir import Dims, DType, Node, Op, Shape, build
from hlow.ir.records import dataclass

_MOST_LEAVES = 32

# The size and the stride of each axis of a walk through an array, with neighbours merged: a reshape keeps it.
Strides = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Constant:
    dtype: DType
    data: bytes

    @staticmethod
    def of(value: object, dtype: DType) -> Constant:
        return Constant(dtype, np.asarray(value, dtype.numpy).tobytes())

    @property
    def value(self) -> np.ndarray[tuple[()], np.dtype[np.generic]]:
        return np.frombuffer(self.data, self.dtype.numpy).reshape(())


@dataclass(frozen=True)
class View:
    array: Node
    strides: Strides
    adds_zero: bool = False  # which turns -0 into 0

    @staticmethod
    def of(array: Node) -> View:
        return View(array, _merged([(array.shape.size, 1)]))

    @property
    def is_whole(self) -> bool:
        """Whether it has each element of the array once, in order."""
        return self.strides == View.of(self.array).strides


@dataclass(frozen=True)
class Choice:
    condition: View
    yes: Background
    no: Background


Leaf = Constant | View
Background = Leaf | Choice


def leaves(tree: Background) -> Iterator[Leaf]:
    if isinstance(tree, Choice):
        yield from leaves(tree.yes)
        yield from leaves(tree.no)
    else:
        yield tree


def conditions(tree: Background) -> Iterator[View]:
    if isinstance(tree, Choice):
        yield tree.condition
        yield from conditions(tree.yes)
        yield from conditions(tree.no)


def views_of(tree: Background) -> list[View]:
    return [x for x in (*leaves(tree), *conditions(tree)) if isinstance(x, View)]


def arrays_of(tree: Background) -> list[Node]:
    """Those of its leaves."""
    return [x.array for x in leaves(tree) if isinstance(x, View)]


def choice(condition: View, yes: Background, no: Background) -> Background:
    return yes if yes == no else Choice(condition, yes, no)


def folded(tree: Background, leaf: Callable[[Leaf], Node], condition: Callable[[View], Node]) -> Node:
    """The tree as selects."""
    if not isinstance(tree, Choice):
        return leaf(tree)
    return build.select(condition(tree.condition), folded(tree.yes, leaf, condition), folded(tree.no, leaf, condition))


def as_array(tree: Background, dims: Dims, array_for: Callable[[Node], Node]) -> Node:
    def whole(leaf: Leaf) -> Node:
        if isinstance(leaf, Constant):
            return build.full(Shape(leaf.dtype, dims), leaf.value)
        array = laid_out(array_for(leaf.array), leaf.strides, dims)
        return array + 0 if leaf.adds_zero else array

    return folded(tree, whole, whole)


def laid_out(array: Node, strides: Strides, dims: Dims) -> Node:
    """The view of an array, by instructions."""
    if array.shape.size == 1:
        return build.broadcast(build.reshape(array, ()), dims)
    sizes = [size for size, _ in strides]
    axes = sorted((d for d, (_, stride) in enumerate(strides) if stride), key=lambda d: -strides[d][1])
    return build.reshape(build.broadcast(build.reshape(array, [sizes[d] for d in axes]), sizes, axes), dims)


def moved(tree: Background, node: Node) -> Background | None:
    """The background of a transpose or a broadcast, from its operand's."""
    if isinstance(tree, Constant):
        return tree
    if isinstance(tree, Choice):
        match [moved(x, node) for x in (tree.condition, tree.yes, tree.no)]:
            case [View() as condition, yes, no] if yes and no:
                return Choice(condition, yes, no)
        return None
    if (axes := _split(tree.strides, node.operands[0].dims)) is None:
        return None
    if node.op is Op.TRANSPOSE:
        axes = [axes[d] for d in node.attrs["dimensions"]]
    else:
        kept = dict(zip(node.attrs["dimensions"], axes))
        axes = [kept.get(d, [(size, 0)]) for d, size in enumerate(node.dims)]
    return replace(tree, strides=_merged([part for axis in axes for part in axis]))


def _split(strides: Strides, dims: Dims) -> list[list[tuple[int, int]]] | None:
    """The part of a walk that each axis makes, if their sizes divide each other."""
    left, axes = list(reversed(strides)), []
    for wanted in dims:
        parts = []
        while wanted > 1:
            size, stride = left.pop()
            if (taken := math.gcd(size, wanted)) not in (size, wanted):
                return None
            parts.append((taken, stride * (size // taken)))
            left += [(size // taken, stride)] if taken < size else []
            wanted //= taken
        axes.append(parts)
    return axes


def _merged(parts: Sequence[tuple[int, int]]) -> Strides:
    merged: list[tuple[int, int]] = []
    for size, stride in parts:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size > 1:
            merged.append((size, stride))
    return tuple(merged)


def applied(
    node: Node, operands: Sequence[Background], lacks_negative_zero: Callable[[Node], bool]
) -> Background | None:
    """The background of an elementwise op, if it is known on every path."""
    budget = _MOST_LEAVES

    def apply(trees: Sequence[Background]) -> Background | None:
        nonlocal budget
        first = trees[0]
        if node.op is Op.SELECT and isinstance(first, Constant):
            return trees[1 if first.value else 2]
        condition = next((x.condition for x in trees if isinstance(x, Choice)), None)
        if condition is None and (scaled := _scaled_zero(node, trees)):
            return scaled
        if condition is None:
            return _of_leaves(node, trees, lacks_negative_zero)
        if (budget := budget - 1) < 0:
            return None
        yes, no = (apply([_given(x, condition, holds) for x in trees]) for holds in (True, False))
        return choice(condition, yes, no) if yes and no else None

    if node.op is Op.SELECT and isinstance(operands[0], View):
        operands = [as_choice(operands[0]), *operands[1:]]
    tree = apply(operands)
    return tree if tree and sum(1 for _ in leaves(tree)) <= _MOST_LEAVES else None


def as_choice(booleans: View) -> Choice:
    return Choice(booleans, Constant.of(True, DType.PRED), Constant.of(False, DType.PRED))


def _given(tree: Background, condition: View, holds: bool) -> Background:
    if not isinstance(tree, Choice):
        return tree
    if tree.condition == condition:
        return tree.yes if holds else tree.no
    return choice(tree.condition, _given(tree.yes, condition, holds), _given(tree.no, condition, holds))


def _scaled_zero(node: Node, operands: Sequence[Background]) -> Choice | None:
    """Zero times or over a broadcast value, such as a learning rate, is 0, -0 or NaN."""
    if node.op not in (Op.MULTIPLY, Op.DIVIDE) or not node.dtype.is_float or node.dtype.bits < 16:
        return None
    match operands[::-1] if node.op is Op.MULTIPLY and isinstance(operands[0], View) else operands:
        case [Constant() as zero, View() as x] if zero.value == 0 and 4 * x.array.shape.size <= node.shape.size:
            scaled = build.full(x.array.shape, zero.value).apply(node.op, x.array + 0 if x.adds_zero else x.array)
            is_nan, is_negative = (View(test, x.strides) for test in (scaled.ne(scaled), is_negative_zero(scaled)))
            nan, negative, positive = (Constant.of(value, node.dtype) for value in (np.nan, -0.0, 0.0))
            return Choice(is_nan, nan, Choice(is_negative, negative, positive))
    return None


def _of_leaves(node: Node, operands: Sequence[Background], lacks_negative_zero: Callable[[Node], bool]) -> Leaf | None:
    op, dtype = node.op, node.dtype
    constants = [x.value for x in operands if isinstance(x, Constant)]
    if len(constants) == len(operands):
        scalar = Node(op, tuple(map(build.constant, constants)), node.attrs, Shape(dtype))
        return Constant.of(evaluate_node(scalar, constants), dtype) if op.row.exact else None
    match operands[::-1] if op.row.commutative and isinstance(operands[0], Constant) else operands:
        case [View() as x, Constant() as y] if build.identity_of(Op.ADD, dtype) is not None:
            if dtype.is_float and np.isnan(y.value) and op in (Op.ADD, Op.SUBTRACT):
                return y
            if op is Op.SUBTRACT:
                op, y = Op.ADD, Constant.of(np.negative(y.value), dtype)
            identity = 1 if op is Op.DIVIDE else build.identity_of(op, dtype)
            if identity is not None and y == Constant.of(identity, dtype):
                return x
            if y == Constant.of(0, dtype) and op is Op.ADD:
                return replace(x, adds_zero=not lacks_negative_zero(x.array))
            if y == Constant.of(0, dtype) and op in (Op.MULTIPLY, Op.AND) and not dtype.is_float:
                return y
        case [View() as x, y] if x == y and op in (Op.MAXIMUM, Op.MINIMUM, Op.AND, Op.OR):
            return x
    return None
