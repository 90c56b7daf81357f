"""The syntax tree that MLIR text parses to."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlow.errors import Source, Span, UnsupportedError
from hlow.ir import AnyShape, Shape
from hlow.ir.cached import cached
from hlow.ir.records import NamedTuple, dataclass

_LONGEST_LIST = 1 << 20


class Dense(NamedTuple):
    """A constant array. `values` is a scalar where every element is the same."""

    shape: Shape
    values: NDArray[Any]

    def as_list(self, span: Span | None) -> Any:
        """Nested lists of Python numbers, for an attribute."""
        if math.prod(max(size, 1) for size in self.shape.dims) > _LONGEST_LIST:
            raise UnsupportedError(f"an attribute of {self.shape} is too large; the limit is 2^20 elements", span)
        return np.broadcast_to(self.values, self.shape.dims).tolist()


class Argument(NamedTuple):
    name: str
    type: AnyShape
    location: str = ""


@dataclass
class Operation:
    """`attrs` are under the names that the text gave them, which differ between the pretty and generic forms."""

    name: str
    start: int  # of the name, in the text
    results: Sequence[str]
    operands: list[str]
    attrs: dict[str, Any]
    regions: Sequence[Region] = ()
    operand_types: Sequence[AnyShape] | None = None  # short forms leave them out
    types: Sequence[AnyShape] = ()
    location: str = ""
    end: int = 0
    like: Operation | None = None  # an earlier one, perhaps of another program, that differs only in its values' names
    conversion: Any = None  # what the importer made of it, for those that are like it


@dataclass
class Region:
    arguments: list[Argument]
    operations: list[Operation]

    @cached
    def captured(self) -> list[str]:
        """The outer values that are used here."""
        defined = {argument.name for argument in self.arguments}
        used: dict[str, None] = {}
        for operation in self.operations:
            inner = [name for region in operation.regions for name in region.captured]
            used |= {name: None for name in operation.operands + inner if name not in defined}
            defined.update(operation.results)
        return list(used)


@dataclass
class Tree:
    source: Source
    name: str = ""
    functions: dict[str, Operation] = field(default_factory=dict)
    locations: dict[str, str] = field(default_factory=dict)  # what each alias, such as #loc3, stands for
    has_unknown_sizes: bool = False
    attrs: dict[str, Any] = field(default_factory=dict)  # the module's own
    meshes: dict[str, str] = field(default_factory=dict)  # the text of each
    partitions: int = 1  # how many devices the caller means it for

    def span_of(self, op: Operation) -> Span:
        return Span(self.source, op.start, op.start + len(op.name))
