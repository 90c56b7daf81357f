"""A module as HLO text, which XLA's parser reads too unless it holds one of hlow's own ops."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlow.ir.attributes import WINDOW_FIELDS, Alias, Config, ConvAxes, Kind, Padding, Range, WindowAxis
from hlow.ir.dtypes import BY_TEXT, DType
from hlow.ir.graph import Computation, Node, Origin
from hlow.ir.ops import Op
from hlow.ir.shapes import AnyShape, Shape, TupleShape
from hlow.ir.sharding import ONE_DEVICE, Partitioning

_MOST_WORDS = 1 << 16
_NOT_IN_A_NAME = re.compile(r"[^\w.-]", re.ASCII)
_NEEDS_ESCAPE = re.compile(rb'[^ -~]|["\\]')
# XLA's lexer takes these for something else where they have no %, as a module's name has not.
_RESERVED = frozenset(
    [*BY_TEXT, "true", "false", "inf", "nan", "HloModule", "ENTRY", "ROOT", "tuple", "opaque", "buffer"]
)


def print_module(
    name: str,
    entry: Computation,
    input_names: Sequence[str] = (),
    aliases: Sequence[Alias] = (),
    partitioning: Partitioning = ONE_DEVICE,
) -> str:
    computations, names = entry.call_graph(), _Names()
    callees = {id(computation): names.fresh(computation.name) for computation in computations}
    header = f"HloModule {_Names().fresh(name)[1:]}"
    if aliases:
        header += f", input_output_alias={{ {', '.join(_alias(each, ', may-alias') for each in aliases)} }}"
    counts = {"replica_count": partitioning.replicas, "num_partitions": partitioning.partitions}
    header += "".join(f", {key}={count}" for key, count in counts.items() if count > 1)
    blocks, labels = [header], _parameter_labels(entry, input_names)
    for computation in computations:
        marker = "ENTRY " if computation is entry else ""
        lines = _Printer(computation, names, callees, labels if computation is entry else {}).lines()
        blocks.append("\n".join([f"{marker}{callees[id(computation)]} {{", *lines, "}"]))
    return "\n\n".join(blocks) + "\n"


def print_computation(computation: Computation) -> str:
    """A computation, with those that it calls."""
    return print_module(computation.name, computation)


def _parameter_labels(entry: Computation, input_names: Sequence[str]) -> dict[Node, str]:
    """An argument's name goes in its parameter's metadata, where JAX puts it."""
    labels, names = {}, iter(input_names)
    for parameter in entry.parameters:
        own = [next(names, "") for _ in parameter.type.leaves()]
        if own and own[0] and isinstance(parameter.type, Shape):
            labels[parameter] = own[0]
    return labels


class _Names:
    def __init__(self) -> None:
        self.used: dict[str, int] = dict.fromkeys(_RESERVED, 0)

    def fresh(self, wanted: str) -> str:
        base = _NOT_IN_A_NAME.sub("_", wanted)
        name = base = base if base[:1].isalpha() else f"v{base}"
        while name in self.used:
            self.used[base] += 1
            name = f"{base}.{self.used[base]}"
        self.used[name] = 0
        return f"%{name}"


class _Printer:
    def __init__(
        self, computation: Computation, names: _Names, callees: dict[int, str], labels: dict[Node, str]
    ) -> None:
        self.computation = computation
        self.callees = callees
        self.labels = labels
        self.names = {
            node: names.fresh((node.origin and node.origin.name) or node.op.text) for node in computation.nodes
        }

    def lines(self) -> Iterable[str]:
        for node in self.computation.nodes:
            marker = "ROOT " if node is self.computation.root else ""
            parts = [f"  {marker}{self.names[node]} = {node.type} {self._call(node)}", *self._attributes(node)]
            yield ", ".join(parts + self._metadata(node))

    def _call(self, node: Node) -> str:
        if node.op is Op.CONSTANT:
            return f"constant({literal(node.attrs['value'])})"
        if node.op is Op.PARAMETER:
            return f"parameter({node.attrs['number']})"
        if node.op is Op.PAD and not node.dims:  # XLA has no spelling for the padding of no axes
            return f"copy({self.names[node.operands[0]]})"
        return f"{node.op}({', '.join([self.names[x] for x in node.operands])})"

    def _attributes(self, node: Node) -> Iterable[str]:
        if node.op is Op.CONDITIONAL and node.operands[0].dtype is DType.PRED:
            yield from (f"{word}_computation={self.callees[id(c)]}" for word, c in zip(("true", "false"), node.callees))
            return
        for name, attr in node.op.row.attrs.items():
            value = node.attrs[name]
            if attr.kind is Kind.COMPUTATION:
                yield f"{name}={self.callees[id(value)]}"
            elif attr.kind is Kind.COMPUTATIONS and value:
                yield f"{name}={_braced(self.callees[id(callee)] for callee in value)}"
            elif attr.kind is Kind.BATCH and value:
                yield f'frontend_attributes={{{name}="{value}"}}'
            elif attr.kind is not Kind.INLINE and (value != attr.default or attr.is_always_printed):
                yield f"{name}={_WRITERS[attr.kind](value)}"
        if node.op is Op.OUTFEED:
            yield f"outfeed_shape={node.operands[0].type}"

    def _metadata(self, node: Node) -> list[str]:
        origin = node.origin or Origin()
        op_name = self.labels.get(node, "") if node.op is Op.PARAMETER else origin.op_name
        texts = {"op_name": op_name, "source_file": origin.source_file}
        fields = [f"{name}={_quoted(text)}" for name, text in texts.items() if text]
        if origin.source_line:
            fields.append(f"source_line={origin.source_line}")
        return [f"metadata={{{' '.join(fields)}}}"] if fields else []


def literal(value: NDArray[Any]) -> str:
    """Each float has just the digits that read back to the same value."""
    if not value.size and math.prod(filter(None, value.shape)) > _MOST_WORDS:
        return "{}"  # XLA wants a pair of braces for each empty row, but there could be 2^48 of them
    if value.size > _MOST_WORDS:  # a word takes much more memory alone than in its text
        step = _MOST_WORDS * len(value) // value.size
        starts = range(0, len(value), step or 1)
        return _braced((literal(value[i : i + step])[1:-1] if step else literal(value[i]) for i in starts), ", ")
    if value.dtype.kind == "c":
        words = [f"({a}, {b})" for a, b in zip(_words(value.real.ravel()), _words(value.imag.ravel()))]
    else:
        words = _words(value.ravel())
    for axis in reversed(range(value.ndim)):
        size, count = value.shape[axis], math.prod(value.shape[:axis])
        words = [_braced(words[i * size : (i + 1) * size], ", ") for i in range(count)]
    return words[0]


def _words(flat: NDArray[Any]) -> list[str]:
    dtype = DType.of(flat.dtype)
    if not dtype.is_float:
        return [str(each).lower() for each in flat.tolist()]
    with np.errstate(invalid="ignore"):
        wide = flat.astype(np.float32) if dtype.is_narrow_float else flat
    words = list(map(str, wide))  # with their points: XLA would read -0 as an integer, and lose its sign
    for i in np.flatnonzero(np.isnan(wide)):
        words[i] = _nan(int(flat[i : i + 1].view(f"u{dtype.itemsize}")[0]), dtype)
    return words


def _nan(bits: int, dtype: DType) -> str:
    if "fn" in dtype.text:  # such a type has one NaN, or one of each sign
        return "-nan" if bits > 0x80 and dtype is not DType.F8E8M0FNU else "nan"
    quiet = 1 << (dtype.finfo.nmant - 1)
    payload = bits & (2 * quiet - 1)
    sign = "-" if bits >> (dtype.bits - 1) else ""
    return f"{sign}nan" if payload == quiet else f"{sign}nan({payload:#x})"


def _braced(items: Iterable[object], separator: str = ",") -> str:
    return "{" + separator.join(map(str, items)) + "}"


def _quoted(text: str) -> str:
    def escape(found: re.Match[bytes]) -> bytes:
        return b"\\" + found[0] if found[0] in b'"\\' else b"\\%03o" % ord(found[0])

    return '"' + _NEEDS_ESCAPE.sub(escape, text.encode(errors="surrogateescape")).decode() + '"'


def _laid_out(shape: AnyShape) -> str:
    """With its layout spelled out even if it is the usual one."""
    if isinstance(shape, TupleShape):
        return f"({', '.join(map(_laid_out, shape.elements))})"
    return f"{shape}{_braced(reversed(range(shape.rank)))}" if shape.layout is None and shape.rank else str(shape)


def _slice(ranges: Sequence[Range]) -> str:
    return _braced((f"[{r.start}:{r.limit}" + (f":{r.stride}]" if r.stride != 1 else "]") for r in ranges), ", ")


def _padding(padding: Sequence[Padding]) -> str:
    count = 3 if any(axis.interior for axis in padding) else 2
    return "x".join("_".join(map(str, axis[:count])) for axis in padding)


def _window(window: Sequence[WindowAxis]) -> str:
    parts = []
    for name, fields in WINDOW_FIELDS.items():
        rows = [[int(getattr(axis, field)) for field in fields] for axis in window]
        if name == "size" or any(row != [getattr(WindowAxis(), field) for field in fields] for row in rows):
            parts.append(f"{name}=" + "x".join("_".join(map(str, row)) for row in rows))
    return _braced(parts, " ")


def _dim_labels(axes: ConvAxes) -> str:
    def labels(letters: str, first: int, second: int, spatial: Sequence[int]) -> str:
        by_axis = {first: letters[0], second: letters[1]} | {axis: str(i) for i, axis in enumerate(spatial)}
        return "".join(by_axis[axis] for axis in sorted(by_axis))

    return f"{labels('bf', *axes[:3])}_{labels('io', *axes[3:6])}->{labels('bf', *axes[6:])}"


def _alias(alias: Alias, kind: str = "") -> str:
    return f"{_braced(alias.output)}: ({alias.operand}, {_braced(alias.path)}{kind})"


_WRITERS: dict[Kind, Callable[[Any], str]] = {
    Kind.INT: str,
    Kind.FLOAT: lambda value: repr(float(value)),
    Kind.BOOL: lambda value: "true" if value else "false",
    Kind.WORD: str,
    Kind.STRING: _quoted,
    Kind.OPAQUE: lambda value: _quoted(str(value)),
    Kind.SHARDING: str,
    Kind.INTS: _braced,
    Kind.WORDS: _braced,
    Kind.GROUPS: lambda groups: _braced(map(_braced, groups)),
    Kind.SHAPES: lambda shapes: _braced(map(_laid_out, shapes), ", "),
    Kind.SLICE: _slice,
    Kind.PADDING: _padding,
    Kind.WINDOW: _window,
    Kind.DIM_LABELS: _dim_labels,
    Kind.ALIASING: lambda aliases: _braced(map(_alias, aliases), ", "),
    Kind.CONFIG: lambda config: _quoted(config.text if isinstance(config, Config) else config),
}
