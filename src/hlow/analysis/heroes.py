"""Heroes: the instructions that need an emitter of their own, and what each lets fuse with it.

A fusion has at most one hero. In XLA: FindNonTrivialHero.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlow.analysis import dot_fusion
from hlow.indexing import maps
from hlow.ir import Computation, Node, Op

MATMULS = frozenset({Op.DOT, Op.CONVOLUTION})  # these may also have an epilogue
_HEROES = MATMULS | {Op.SCATTER, Op.SORT, Op.TOPK, Op.CUMULATIVE, Op.SELECT_AND_SCATTER, Op.LIBRARY_CALL}
_TINY_ARRAY = 16  # elements

# A reduction of no more elements than this is cheap enough to sit anywhere in a kernel, like an elementwise op.
SHORT_REDUCTION = 32


def is_hero(node: Node) -> bool:
    return node.op in _HEROES or (node.op is Op.DYNAMIC_UPDATE_SLICE and _updates_in_place(node))


def _updates_in_place(node: Node) -> bool:
    """A fixed update of most of an array, such as a stencil's, is better as one pass that writes all of it."""
    if any(start.op is not Op.CONSTANT for start in node.operands[2:]):
        return True
    return node.shape.size > _TINY_ARRAY and 2 * node.operands[1].shape.size < node.shape.size


def is_long_reduction(node: Node) -> bool:
    return node.op is Op.REDUCE and math.prod(maps.reduced_sizes(node)) > SHORT_REDUCTION


def hero_of(fusion: Computation) -> Node | None:
    return next((node for node in fusion.nodes if is_hero(node)), None)


def long_reduction_of(fusion: Computation) -> Node | None:
    """A fusion with no hero may have one long reduction, which has an element for each element of the results."""
    return next((node for node in fusion.nodes if is_long_reduction(node)), None)


def updated_operands(hero: Node) -> Sequence[Node]:
    """The arrays that a hero changes in place; each becomes the result with the same number."""
    if hero.op is Op.SCATTER:
        return hero.operands[: len(hero.operands) // 2]
    return hero.operands[:1] if hero.op is Op.DYNAMIC_UPDATE_SLICE else ()


def unfused_operands(hero: Node) -> list[int]:
    """Which operands the hero's emitter wants in memory. It can compute the others as it reads them."""
    if hero.op in MATMULS:
        fused = dot_fusion.fused_operands(hero)
        return [i for i in range(len(hero.operands)) if i not in fused]
    return list(range(len(hero.operands if hero.op is Op.LIBRARY_CALL else updated_operands(hero))))
