"""The parser of HLO's shapes, and of attribute values of each `Kind`."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

from hlow.errors import ParseError, Source, Span, UnsupportedError
from hlow.frontends import replica_groups
from hlow.frontends.lexer import DIGITS, Lexer, token, unescape, without_comments
from hlow.frontends.mlir.attributes import AttributeParser
from hlow.frontends.patterns import regex
from hlow.ir import AnyShape, Dims, Shape, TupleShape, dtypes
from hlow.ir.attributes import WINDOW_FIELDS, Alias, Config, ConvAxes, Padding, Range, WindowAxis
from hlow.ir.limits import check_tuple, checked_shape

ARRAY = token(r"(([a-z]\w*+)\[([^][]*+)\](?:\{([0-9, ]*+)(?::[^{}]*+)?\})?)")
_SIZE = regex(rf"\s*+(<=)?\s*+({DIGITS})\s*+")
_INTEGERS = token(rf"\{{((?:{DIGITS}(?:,(?!\}})|(?=\}})))*+)\}}")
_FLOAT = token(r"([-+]?(?:inf|nan|(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?))")
_BOOL = token(r"((?i:true|false))\b")
_GRID = token(rf"(-?{DIGITS}(?:[_x]-?{DIGITS})*+)")
_LABELS = token(r"([0-9a-z]+)_([0-9a-z]+)->([0-9a-z]+)")
_BARE = token(r"[\w.%+?-]+(?:>[\w?]+)?|<=")
_DEVICE_IDS = token(r",\s*+device_ids\s*+=")
_ALIAS_KIND = token(r",\s*(?:may|must)[-_]alias")
_ESCAPE = regex(rb"\\([0-7]{1,3}|x[0-9a-fA-F]{1,2}|.)")
_ESCAPED = dict(zip(b"abfnrtv", b"\a\b\f\n\r\t\v"))


def _escaped_byte(code: bytes) -> int:
    if code[0] in b"01234567":
        return int(code, 8) & 255
    return int(code[1:], 16) if len(code) > 1 else _ESCAPED.get(code[0], code[0])


def unescaped(text: str) -> str:
    return unescape(text, _ESCAPE, _escaped_byte)


class ValueParser(Lexer):
    def __init__(self, source: Source, start: int = 0) -> None:
        super().__init__(source, start)
        self._arrays: dict[str, Shape] = {}

    def shape(self) -> AnyShape:
        if self.at("("):
            return check_tuple(TupleShape(tuple(self.sequence("()", self.shape))))
        found = self.take(ARRAY, "a shape, such as f32[2,3]")
        if found[1] not in self._arrays:
            self._arrays[found[1]] = self._array(found)
        return self._arrays[found[1]]

    def _array(self, found: re.Match[str]) -> Shape:
        span = self.span(*found.span(1))
        if found[2] not in dtypes.BY_TEXT:
            raise ParseError(f"expected an element type, not {found[2]!r}", self.span(found.start()))
        listed = without_comments(found[3])
        if "?" in listed:
            raise UnsupportedError(f"{found[1]} is an unbounded dynamic shape, which is not supported", span)
        written = listed.split(",") if listed.strip() else []
        sizes = [size for size in map(_SIZE.fullmatch, written) if size]
        if len(sizes) != len(written) or (found[2] == "token" and sizes):
            raise ParseError("expected sizes that are whole numbers, such as f32[2,3]", span)
        layout = None if found[4] is None else found[4].replace(",", " ").split()
        if layout is not None and sorted(layout) != sorted(map(str, range(len(sizes)))):
            raise ParseError("a layout must name each axis once", span)
        dims, dynamic = [int(size[2]) for size in sizes], tuple(d for d, size in enumerate(sizes) if size[1])
        return checked_shape(dtypes.BY_TEXT[found[2]], dims, span, dynamic, tuple(map(int, layout)) if layout else None)

    def number(self) -> float:
        return float(self.take(_FLOAT, "a number")[1])

    def boolean(self) -> bool:
        return self.take(_BOOL, "true or false")[1].lower() == "true"

    def string(self) -> str:
        return unescaped(self.quoted())

    def integers(self) -> Dims:
        if plain := self.match(_INTEGERS):
            return tuple(map(int, plain[1].split(","))) if plain[1] else ()
        return tuple(self.sequence("{}", self.integer))

    def words(self) -> tuple[str, ...]:
        return tuple(self.sequence("{}", self.word))

    def shapes(self) -> tuple[AnyShape, ...]:
        return tuple(self.sequence("{}", self.shape))

    def groups(self) -> tuple[Dims, ...]:
        """`{{0,1},{2,3}}`, `[2,2]<=[2,2]T(1,0)`, or `mesh['x'=2,'y'=2] {'x'}`."""
        span = self.span(self.pos)
        if self.at("["):
            sizes = self.sequence("[]", self.integer)
            self.expect("<=")
            return replica_groups.in_rows(self._iota(span), sizes, span)
        if not self.accept("mesh"):
            return tuple(self.sequence("{}", self.integers))
        mesh = self.bracketed()
        devices = self._device_ids(span) if self.match(_DEVICE_IDS) else []
        return replica_groups.along_mesh_axes(mesh, self.bracketed(), devices, span)

    def _device_ids(self, span: Span) -> list[int]:
        if not self.at("(["):
            return self.sequence("()", self.integer)
        self.expect("(")
        devices = self._iota(span)
        self.expect(")")
        return devices

    def _iota(self, span: Span) -> list[int]:
        dims = self.sequence("[]", self.integer)
        order = self.sequence("()", self.integer) if self.accept("T") else range(len(dims))
        return replica_groups.transposed_iota(dims, order, span)

    def ranges(self) -> tuple[Range, ...]:
        def bounds() -> Range:
            self.expect("[")
            start = self.integer()
            self.expect(":")
            found = Range(start, self.integer(), self.integer() if self.accept(":") else 1)
            self.expect("]")
            return found

        return tuple(self.sequence("{}", bounds))

    def _grid(self, lengths: tuple[int, ...], example: str) -> list[list[int]]:
        """Numbers joined by _ for one axis, and by x between axes."""
        found = self.take(_GRID, f"numbers such as {example}")
        axes = [list(map(int, axis.split("_"))) for axis in found[1].split("x")]
        if any(len(axis) not in lengths for axis in axes):
            raise ParseError(f"expected numbers such as {example}", self.span(*found.span(1)))
        return axes

    def padding(self) -> tuple[Padding, ...]:
        return tuple(Padding(*axis) for axis in self._grid((2, 3), "0_1x2_2_1"))

    def window(self) -> tuple[WindowAxis, ...]:
        axes: list[dict[str, Any]] = []
        self.expect("{")
        while not self.accept("}"):
            start, fields = self.pos, WINDOW_FIELDS.get(self.word())
            if fields is None:
                raise ParseError(f"expected one of {', '.join(WINDOW_FIELDS)}", self.span(start))
            self.expect("=")
            values = self._grid((len(fields),), "1_1x0_2" if len(fields) == 2 else "3x3")
            axes = axes or [{} for _ in values]
            if len(axes) != len(values):
                raise ParseError(f"expected an entry for each of the window's {len(axes)} axes", self.span(start))
            for axis, numbers in zip(axes, values):
                axis.update(zip(fields, numbers))
        return tuple(WindowAxis(**axis | {"reversed": bool(axis.get("reversed"))}) for axis in axes)

    def dim_labels(self) -> ConvAxes:
        found = self.take(_LABELS, "labels such as b01f_01io->b01f")
        if (axes := ConvAxes.from_labels(*found.groups())) is None:
            raise ParseError("expected each axis to be labelled once", self.span(found.start(), found.end(3)))
        return axes

    def aliases(self) -> tuple[Alias, ...]:
        def alias() -> Alias:
            output = self.integers()
            self.expect(":")
            if not self.accept("("):
                return Alias(output, self.integer(), ())
            operand = self.integer()
            self.expect(",")
            path = self.integers()
            self.match(_ALIAS_KIND)
            self.expect(")")
            return Alias(output, operand, path)

        return tuple(self.sequence("{}", alias))

    def config(self) -> str:
        return self.string() if self.at('"') else self.bracketed()

    def raw_value(self) -> str:
        start = self.pos
        self.skip_value()
        return self.text[start : self.pos]

    def skip_value(self) -> None:
        """Pass over the value of an attribute that means nothing to hlow."""
        if self.at('"'):
            self.quoted()
        elif self.at(("{", "(", "[")):
            self.bracketed()
        elif not self.match(ARRAY):
            self.take(_BARE, "a value")


def as_dictionary(text: str) -> Config | None:
    """A backend config that is an MLIR dictionary, as one. A dump may hold it in a string in JSON."""
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"custom_call_backend_config": {"attributes": str(inner)}} | {
                "customCallBackendConfig": {"attributes": str(inner)}
            }:
                text = inner
    try:
        return AttributeParser(Source("backend_config", text)).config() if text.startswith("{") else None
    except ParseError:
        return None
