"""The table of recipes by target, and the checks that every call gets."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence

from hlow.decompositions.custom_calls.settings import Settings
from hlow.errors import ShapeError
from hlow.ir import AnyShape, DType, Node, Shape, TupleShape, build
from hlow.ir.cached import cached

# One for each result of a call. None stands for a result that is only the library's scratch memory.
Results = Sequence[Node | None]
Recipe = Callable[..., Results]  # takes a Call, then its operands

_RECIPES: dict[str, Recipe] = {}


def handles(*patterns: str) -> Callable[[Recipe], Recipe]:
    """File a recipe under the targets that some regular expressions match."""

    def register(recipe: Recipe) -> Recipe:
        _RECIPES["|".join(patterns)] = recipe
        return recipe

    return register


def recipe_for(target: str) -> Recipe | None:
    return next((recipe for pattern, recipe in _RECIPES.items() if re.fullmatch(pattern, target)), None)


@handles(
    "Sharding|SPMDFullToShardShape|SPMDShardToFullShape|LayoutConstraint|annotate_device_placement",
    "MoveToHost|MoveToDevice|PinToDevice|Pin|Unpin|dce_sink",
    "Assume(Gather|Scatter)IndicesInBound|GatherScatterIndicesBitpacked",
    r"xla\.sdy\..+",
)
def mark(call: Call, *operands: Node) -> Results:
    """A note on sharding, layout, placement, indices or use, which changes no value. Alone, it may take tuples."""
    return operands if call.results else []


@handles("AllocateBuffer", "CreateBuffer")
def _allocate(call: Call) -> Results:
    return [None] * len(call.results)


class Call:
    """A custom call, whose attributes and declared results are the user's and may be anything."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.target: str = node.attrs["custom_call_target"]
        self.results: Sequence[AnyShape] = node.type.elements if isinstance(node.type, TupleShape) else [node.type]

    @cached
    def settings(self) -> Settings:
        return Settings.of(self.node.attrs["backend_config"])

    def expand(self, recipe: Recipe) -> Node:
        operands = self.node.operands
        try:
            inspect.signature(recipe).bind(self, *operands)
        except TypeError:
            raise ShapeError(f"cannot take {len(operands)} operand{'s' * (len(operands) != 1)}") from None
        if recipe is not mark:
            for x in operands:
                if not isinstance(x.type, Shape) or x.dtype is DType.TOKEN:
                    raise ShapeError(f"operands must be arrays, not {x.type}")
        found = recipe(self, *operands)
        if recipe not in (mark, _allocate):  # which compute nothing
            self.settings.refuse_the_rest()
        if len(found) == 1 and found[0] is not None and found[0].type == self.node.type:
            return found[0]
        values = [build.full(self.result(i), 0) if x is None else x for i, x in enumerate(found)]
        whole = build.tuple_of(values) if isinstance(self.node.type, TupleShape) else build.tuple_unless_one(values)
        if whole.type != self.node.type:
            raise ShapeError(f"the result is {whole.type}, not {self.node.type}")
        return whole

    def result(self, index: int, least_rank: int = 0) -> Shape:
        """The declared shape of one result."""
        shape = self.results[index] if index < len(self.results) else None
        if not isinstance(shape, Shape) or shape.dtype is DType.TOKEN or shape.rank < least_rank:
            raise ShapeError(f"the result cannot be {self.node.type}")
        return shape
