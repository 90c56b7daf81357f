"""Checked access to an operation's operands and attributes, under either spelling. In MLIR: an op's adaptor."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from hlow.errors import ParseError, ShapeError, Span, counted
from hlow.frontends.mlir.tree import Dense, Operation, Region
from hlow.ir import AnyShape, Dims, Node, Shape
from hlow.ir.attributes import REQUIRED
from hlow.ir.limits import checked_shape
from hlow.ir.shape_inference.checks import as_array
from hlow.ir.shapes import tuple_unless_one

# What the generic and pretty forms call an attribute, where HLO's name is another.
_SPELLINGS = {
    "dimensions": "dims dim dimension broadcast_dimensions permutation all_gather_dim scatter_dimension",
    "iota_dimension": "dim",
    "dynamic_slice_sizes": "sizes slice_sizes",
    "direction": "comparison_direction",
    "lhs_batch_dims": "lhs_batching_dimensions batching_dims",
    "rhs_batch_dims": "rhs_batching_dimensions batching_dims",
    "lhs_contracting_dims": "lhs_contracting_dimensions contracting_dims",
    "rhs_contracting_dims": "rhs_contracting_dimensions contracting_dims",
    "lhs_ragged_dims": "lhs_ragged_dimensions",
    "rhs_group_dims": "rhs_group_dimensions",
    "operand_precision": "precision precision_config",
    "dim_labels": "dim_numbers dimension_numbers",
    "window": "window_dimensions",
    "window_strides": "stride",
    "lhs_dilation": "lhs_dilate base_dilations",
    "rhs_dilation": "rhs_dilate window_dilations",
    "window_reversal": "reverse",
    "padding": "pad low edge_padding_low",
    "edge_padding_low": "low",
    "edge_padding_high": "high",
    "interior_padding": "interior",
    "slice": "start_indices",
    "fft_type": "type",
    "fft_length": "length",
    "rng_algorithm": "algorithm",
    "rng_distribution": "distribution",
    "custom_call_has_side_effect": "has_side_effect",
    "channel_id": "handle",
}
SPELLINGS = {name: (name, *others.split()) for name, others in _SPELLINGS.items()}

# Attributes that only gather others.
_GROUPS = {"channel_handle", "composite_attributes", "window"}
_GROUPS |= {f"{prefix}dimension_numbers" for prefix in ("", "dot_", "scatter_", "ragged_dot_")}


class OpAdaptor:
    __slots__ = ("attrs", "op", "operands", "span")

    def __init__(self, op: Operation, operands: list[Node], span: Span) -> None:
        self.op = op
        self.operands = operands
        self.span = span
        self.attrs = attrs = op.attrs
        for name in attrs:
            if name in _GROUPS and isinstance(attrs[name], dict):
                self.attrs = attrs[name] | self.attrs

    # Operands, regions and results.

    def arrays(self, count: int | None = None) -> list[Node]:
        """The operands, which must be `count` arrays."""
        if count is not None and len(self.operands) != count:
            raise ShapeError(f"expected {counted(count, 'operand')}, not {len(self.operands)}")
        for x in self.operands:
            if not isinstance(x.type, Shape) or x.type.holds_token:
                raise ShapeError(f"operands must be arrays, not {x.type}")
        return self.operands

    def regions(self, count: int) -> Sequence[Region]:
        if len(self.op.regions) != count:
            raise ShapeError(f"expected {counted(count, 'region')}, not {len(self.op.regions)}")
        return self.op.regions

    @property
    def type(self) -> AnyShape:
        """The results' type as written, which may have unknown sizes."""
        return tuple_unless_one(self.op.types)

    @property
    def shape(self) -> Shape:
        return as_array(self.type)

    def sized(self, shape: Shape, dims: Dims) -> Shape:
        """`shape` with sizes that were computed."""
        if min(dims, default=0) < 0:
            raise ShapeError(f"the sizes {list(dims)} must not be negative")
        return checked_shape(shape.dtype, dims, self.span)

    # Attributes.

    def get(self, name: str, kind: Any, default: Any = REQUIRED) -> Any:
        for spelling in SPELLINGS.get(name) or (name,):
            if spelling in self.attrs:
                if not isinstance(value := self.attrs[spelling], kind) or (kind is int and not _is_integer(value)):
                    raise self.malformed(name)
                return value
        if default is REQUIRED:
            raise ShapeError(f"the attribute {name} is missing")
        return default

    def unnamed(self, index: int, name: str, kind: Any, default: Any = REQUIRED) -> Any:
        """An attribute that the pretty form gives by its position."""
        given = self.attrs.get("", ())
        if not isinstance(given, list) or index >= len(given):
            return self.get(name, kind, default)
        if not isinstance(given[index], kind):
            raise self.malformed(name)
        return given[index]

    def number(self, name: str, default: Any = REQUIRED) -> float:
        value = self.get(name, (int, float), default)
        if isinstance(value, int) and not _is_integer(value):
            raise self.malformed(name)
        return float(value)

    def ints(self, name: str, default: Any = REQUIRED) -> Dims:
        value = self.get(name, (list, int, Dense), default)
        return value if value is default else self.as_ints(value, name)

    def rows(self, name: str, default: Any = REQUIRED) -> tuple[Dims, ...]:
        value = self.get(name, (list, Dense), default)
        return tuple(self.as_ints(row, name) for row in self._listed(value))

    def as_ints(self, value: Any, name: str) -> Dims:
        values = self._listed(value)
        for each in values:
            if not isinstance(each, int) or abs(each) >> 64:
                raise self.malformed(name)
        return tuple(map(int, values))

    def _listed(self, value: Any) -> Sequence[Any]:
        value = value.as_list(self.span) if isinstance(value, Dense) else value
        return value if isinstance(value, list | tuple) else [value]

    def malformed(self, name: str) -> ParseError:
        return ParseError(f"{self.op.name}: the attribute {name} has the wrong kind of value", self.span_of(name))

    def span_of(self, attr: str | None) -> Span:
        """Where an attribute is written, or the types if `attr` is "shape"; else the op's name."""
        source, start, _ = self.span
        if attr == "shape" and (last := source.text.rfind("tensor<", start, self.op.end)) >= 0:
            return Span(source, last, source.text.find(">", last) + 1)
        names = "|".join(map(re.escape, SPELLINGS.get(attr or "", (attr or "",))))
        found = attr and re.compile(rf"\b(?:{names})(?=\s*=)").search(source.text, start, self.op.end)
        return Span(source, *found.span()) if found else self.span


def _is_integer(value: object) -> bool:
    """Whether it is a number, not a flag, that some integer type holds."""
    return type(value) is int and not abs(value) >> 64
