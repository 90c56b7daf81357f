"""One operation while it is converted: its operands as nodes, and checked access to its attributes."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hlow.errors import ParseError, ShapeError, Span, UnsupportedError
from hlow.frontends.groups import along_mesh_axes
from hlow.frontends.mlir.tree import Dense, Operation, Region
from hlow.frontends.scanner import DIGITS
from hlow.frontends.sizes import checked_shape
from hlow.ir import AnyShape, Dims, Node, Op, Origin, Shape, make
from hlow.ir.attributes import PYTHON_TYPES, REQUIRED, Kind
from hlow.ir.shapes import tuple_unless_one

if TYPE_CHECKING:
    from hlow.frontends.stablehlo.scope import Scope

Handler = Callable[["Site"], Node | Sequence[Node]]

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

_MESH_GROUPS = re.compile(
    r"#\w+\.replica_group_mesh_axes<\s*+mesh\s*+=\s*+(.*?),\s*+axes\s*+=\s*+\[([^][]*+)\]\s*+>", re.DOTALL
)
_DEVICE_IDS = re.compile(r"device_ids\s*+=\s*+(?:dense<)?\[([0-9,\s]*+)\]")


class Site:
    __slots__ = ("attrs", "op", "operands", "origin", "scope")

    def __init__(self, scope: Scope, op: Operation, operands: list[Node], origin: Origin) -> None:
        self.scope = scope
        self.op = op
        self.operands = operands
        self.origin = origin
        self.attrs = attrs = op.attrs
        for name in attrs:
            if name in _GROUPS and isinstance(attrs[name], dict):
                self.attrs = attrs[name] | self.attrs

    # Operands, regions and results.

    def arrays(self, count: int | None = None) -> list[Node]:
        """The operands, which must be `count` arrays."""
        if count is not None and len(self.operands) != count:
            raise ShapeError(f"expected {count} operand{'s' * (count != 1)}, not {len(self.operands)}")
        for x in self.operands:
            if not isinstance(x.type, Shape) or x.type.holds_token:
                raise ShapeError(f"operands must be arrays, not {x.type}")
        return self.operands

    def regions(self, count: int) -> Sequence[Region]:
        if len(self.op.regions) != count:
            raise ShapeError(f"expected {count} region{'s' * (count != 1)}, not {len(self.op.regions)}")
        return self.op.regions

    @property
    def type(self) -> AnyShape:
        """The results' type as written, which may have unknown sizes."""
        return tuple_unless_one(self.op.types)

    @property
    def shape(self) -> Shape:
        if not isinstance(shape := self.type, Shape) or shape.holds_token:
            raise ShapeError(f"the result must be an array, not {shape}")
        return shape

    def known(self, x: Node, role: str, length: int | None = None) -> Dims:
        """The integers in an operand that has to be known when compiling."""
        if not x.dtype.is_integer or length not in (None, x.shape.size):
            raise ShapeError(f"{role} must be {length or 'some'} integers, not {x.type}")
        if (value := self.scope.program.fold(x)) is None:
            message = f"{self.op.name}: {role} must follow from constants and the shapes of the arguments"
            raise UnsupportedError(f"{message}; an unbounded dynamic shape is not supported", self.origin.span)
        return tuple(value.ravel().tolist())

    def sized(self, shape: Shape, dims: Dims) -> Shape:
        """`shape` with sizes that were computed."""
        if min(dims, default=0) < 0:
            raise ShapeError(f"the sizes {list(dims)} must not be negative")
        return checked_shape(shape.dtype, dims, self.origin.span)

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
        value = value.as_list(self.origin.span) if isinstance(value, Dense) else value
        return value if isinstance(value, list | tuple) else [value]

    def malformed(self, name: str) -> ParseError:
        return ParseError(f"{self.op.name}: the attribute {name} has the wrong kind of value", self.span_of(name))

    def span_of(self, attr: str | None) -> Span:
        """Where an attribute is written, or the types if `attr` is "shape"; else the op's name."""
        assert self.origin.span
        source, start, _ = self.origin.span
        if attr == "shape" and (last := source.text.rfind("tensor<", start, self.op.end)) >= 0:
            return Span(source, last, source.text.find(">", last) + 1)
        names = "|".join(map(re.escape, SPELLINGS.get(attr or "", (attr or "",))))
        found = attr and re.compile(rf"\b(?:{names})(?=\s*=)").search(source.text, start, self.op.end)
        return Span(source, *found.span()) if found else self.origin.span

    # Instructions.

    def emit(self, op: Op, *operands: Node, shape: AnyShape | None = None, **attrs: Any) -> Node:
        """An instruction with exactly these attributes."""
        node = make(op, *operands, shape=shape, origin=self.origin, **attrs)
        if node.has_effects:
            self.scope.keep.append(node)
        return node

    def translate(self, op: Op, *operands: Node, shape: AnyShape | None = None, **attrs: Any) -> Node:
        """An instruction with this op's result type, which takes from this op the attributes not given."""
        for name, attr in op.row.attrs.items():
            if name not in attrs:
                attrs[name] = self._read(name, attr.kind, attr.default)
        return self.emit(op, *operands, shape=shape or self.type, **attrs)

    def _read(self, name: str, kind: Kind, default: Any) -> Any:
        if kind is Kind.INTS:
            return self.ints(name, ())  # MLIR leaves an empty list out
        if kind is Kind.GROUPS:
            return self._groups(name)
        if kind is Kind.FLOAT:
            return self.number(name, default)
        return self.get(name, PYTHON_TYPES[kind], default)

    def _groups(self, name: str) -> tuple[Dims, ...]:
        written = self.attrs.get(name)
        if isinstance(written, str) and (found := _MESH_GROUPS.fullmatch(written)):
            mesh = self.scope.program.tree.meshes.get(found[1].strip("@ "), found[1])
            listed = _DEVICE_IDS.search(mesh)
            devices = [int(number) for number in re.findall(DIGITS, listed[1])] if listed else []
            return along_mesh_axes(mesh, found[2], devices, self.span_of(name))
        return tuple(tuple(i for i in row if i != -1) for row in self.rows(name, ()))  # -1 pads a short group


def _is_integer(value: object) -> bool:
    """Whether it is a number, not a flag, that some integer type holds."""
    return type(value) is int and not abs(value) >> 64
