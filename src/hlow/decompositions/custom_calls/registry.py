"""The decomposition for each custom call target, and the checks that every call gets."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence

from hlow.decompositions.custom_calls.backend_config import BackendConfig
from hlow.errors import ShapeError, counted
from hlow.ir import AnyShape, DType, Node, Shape, TupleShape, build
from hlow.ir.cached import cached

# One for each result of a call. None stands for a result that is only the library's scratch memory.
Results = Sequence[Node | None]
Decomposition = Callable[..., Results]  # takes a CustomCall, then its operands

_DECOMPOSITIONS: dict[str, Decomposition] = {}


def handles(*patterns: str) -> Callable[[Decomposition], Decomposition]:
    """Register a decomposition for the targets that some regular expressions match."""

    def register(decomposition: Decomposition) -> Decomposition:
        _DECOMPOSITIONS["|".join(patterns)] = decomposition
        return decomposition

    return register


def decomposition_for(target: str) -> Decomposition | None:
    return next(
        (decomposition for pattern, decomposition in _DECOMPOSITIONS.items() if re.fullmatch(pattern, target)), None
    )


@handles(
    "Sharding|SPMDFullToShardShape|SPMDShardToFullShape|LayoutConstraint|annotate_device_placement",
    "MoveToHost|MoveToDevice|PinToDevice|Pin|Unpin|control_dep",
    "Assume(Gather|Scatter)IndicesInBound|GatherScatterIndicesBitpacked",
    r"xla\.sdy\..+",
)
def mark(call: CustomCall, *operands: Node) -> Results:
    """A note on sharding, layout, placement, indices or order, which changes no value. Alone, it may take tuples."""
    return operands if call.results else []


@handles("AllocateBuffer", "CreateBuffer")
def _allocate(call: CustomCall) -> Results:
    return [None] * len(call.results)


class CustomCall:
    """A custom call, whose attributes and declared results are the user's and may be anything."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.target: str = node.attrs["custom_call_target"]
        self.results: Sequence[AnyShape] = node.type.elements if isinstance(node.type, TupleShape) else [node.type]

    @cached
    def config(self) -> BackendConfig:
        return BackendConfig.of(self.node.attrs["backend_config"])

    def expand(self, decomposition: Decomposition) -> Node:
        operands = self.node.operands
        try:
            inspect.signature(decomposition).bind(self, *operands)
        except TypeError:
            raise ShapeError(f"cannot take {counted(len(operands), 'operand')}") from None
        if decomposition is not mark:
            for x in operands:
                if not isinstance(x.type, Shape) or x.dtype is DType.TOKEN:
                    raise ShapeError(f"operands must be arrays, not {x.type}")
        found = decomposition(self, *operands)
        if decomposition not in (mark, _allocate):  # which compute nothing
            self.config.refuse_the_rest()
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
