"""Sibling fusion of reductions: those that read the same array along the same axes become one, which reads it once.

Before:
    total = f32[8] reduce(x, zero), dimensions={0}, to_apply=add
    squares = f32[8] reduce(xx, zero), dimensions={0}, to_apply=add
After:
    both = (f32[8], f32[8]) reduce(x, xx, zero, zero), dimensions={0}, to_apply=add_each
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any

from hlow.analysis.heroes import is_long_reduction
from hlow.analysis.reducers import monoid_ops
from hlow.ir import Computation, Node, Op, Shape, build, make
from hlow.ir.subgraphs import replace_uses

_MOST_SIBLINGS = 4
_MOST_SEARCHED = 24  # nodes behind a reduction, in looking for what it reads


def merge_sibling_reductions(computation: Computation) -> Computation:
    if sum(map(is_long_reduction, computation.nodes)) < 2 or computation.effects:
        return computation
    # Reductions with equally many others behind them cannot depend on one another.
    level: dict[Node, int] = {}
    families: dict[Any, list[tuple[list[Node], set[Node]]]] = defaultdict(list)
    for node in computation.nodes:
        level[node] = max([level[x] for x in node.operands], default=0)
        if node.op is Op.REDUCE:
            level[node] += 1
        if is_long_reduction(node) and len(node.operands) == 2 and monoid_ops(node.attrs["to_apply"]):
            _join_family(node, families[level[node], node.operands[0].dims, node.attrs["dimensions"]])
    merged: dict[Node, Node] = {}
    for members, _ in chain.from_iterable(families.values()):
        if len(members) > 1:
            merged.update(zip(members, build.elements(_merged(members))))
    return replace_uses(computation, merged)


def _join_family(node: Node, families: list[tuple[list[Node], set[Node]]]) -> None:
    behind, size = [node.operands[0]], node.operands[0].shape.size
    for x in behind:
        if len(behind) < _MOST_SEARCHED and (x.op.elementwise or x.op is Op.RESHAPE):
            behind += [y for y in x.operands if y.shape.size == size and y.op is not Op.BROADCAST]
    for members, read in families[-_MOST_SIBLINGS:]:
        if len(members) < _MOST_SIBLINGS and not read.isdisjoint(behind):
            members.append(node)
            read.update(behind)
            return
    families.append(([node], set(behind)))


def _merged(members: Sequence[Node]) -> Node:
    def combine_each(*values: Node) -> list[Node]:
        return [build.inline(x.attrs["to_apply"], values[i :: len(members)]) for i, x in enumerate(members)]

    reducer = build.trace("each", [Shape(x.dtype) for x in members] * 2, combine_each)
    operands = [x.operands[i] for i in (0, 1) for x in members]
    first = members[0]
    return make(Op.REDUCE, *operands, dimensions=first.attrs["dimensions"], to_apply=reducer, origin=first.origin)
