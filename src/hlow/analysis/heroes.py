"""Heroes: the instructions that need an emitter of their own, and what each lets fuse with it.

A fusion has at most one hero. In XLA: FindNonTrivialHero.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlow.analysis import dot_fusion
from hlow.analysis.matmuls import minor_axis
from hlow.indexing import maps
from hlow.ir import Computation, Node, Op
from hlow.ir.shapes import other_axes

MATMULS = frozenset({Op.DOT, Op.RAGGED_DOT, Op.CONVOLUTION})  # these may also have an epilogue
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


def elements_read(hero: Node, operand: Node) -> int:
    """How many elements of an operand a hero takes. Pooling windows that overlap take each one several times."""
    if hero.op is Op.SELECT_AND_SCATTER and operand is hero.operands[0]:
        return hero.operands[1].shape.size * math.prod(maps.reduced_sizes(hero))
    return operand.shape.size


def run_length(hero: Node, operand: Node) -> int:
    """How many neighbouring elements of an operand a hero can take at once."""
    if hero.op is Op.SORT:
        return 1
    if hero.op is not Op.SCATTER:
        return operand.shape.size
    attrs, dims = hero.attrs, hero.operands[0].dims
    spanned = other_axes(len(dims), attrs["inserted_window_dims"], attrs["input_batching_dims"])
    along = dict(zip(spanned, attrs["update_window_dims"])).get(minor_axis(dims))
    return 1 if along is None or operand is hero.operands[len(hero.operands) // 2] else int(operand.dims[along])
