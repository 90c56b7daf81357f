"""The parser of MLIR's types and attributes, which become shapes and plain Python values."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from hlow.errors import ParseError, Source, Span, UnsupportedError
from hlow.frontends import literals
from hlow.frontends.lexer import COMMENT, DIGITS, QUOTED, Lexer, token, unescape, without_comments
from hlow.frontends.mlir.tree import Dense
from hlow.frontends.patterns import regex
from hlow.ir import AnyShape, DType, Shape, TupleShape
from hlow.ir.attributes import Config, ConvAxes
from hlow.ir.cached import cached
from hlow.ir.dtypes import BY_MLIR
from hlow.ir.limits import MAX_ELEMENTS, check_tuple, checked_shape
from hlow.ir.shapes import TOKEN, UNKNOWN, tuple_unless_one

FunctionType = tuple[list[AnyShape], list[AnyShape]]

_ELEMENTS = BY_MLIR | {"index": DType.S64}
_ELEMENTS |= {"s" + dtype.mlir: dtype for dtype in DType if dtype.is_signed}
TENSOR = r"tensor<(?:[0-9]{1,9}+x){0,8}+\w{1,16}+(?:<f\d\d>)?+>"
_TENSOR = token(f"({TENSOR})")
_SIZES = token(rf"((?:(?:{DIGITS}|\?)\s*x\s*)*)")
_ELEMENT = token(r"(complex<\s*\w+\s*>|[!\w.]+)")
_TOKEN = token(r"!(?:stablehlo|mhlo)\.token")
_BOUNDS = token(r"#\w+\.(?:bounds|type_extensions<\s*bounds\s*=\s*)")
_INTEGERS = token(rf"\[((?:-?{DIGITS}(?:, (?!\])|(?=\])))*+)\]")
_NUMBER = token(r"(-?0x[0-9a-fA-F]{1,32}|[-+]?[0-9]{1,400}(\.[0-9]*(?:[eE][-+]?[0-9]+)?)?)")
_ALIAS = token(r"([#!][\w.$-]+)")
_ENUM = token(r'<\s*+"?\w++\s++(\w++)"?\s*+>')  # older text has the quotes
_FIELDS = regex(r"<\s*(?:\w+\s*=|>)")
_SYMBOL = token(rf"@(?:([\w.$-]+)|({QUOTED}))")
_BLOB = regex(r'(?<![\w.$-])([\w.$-]++)\s*+:\s*+("0x[^"]*+")')
_ELEMENTS_END = regex(rf"(?:[^>/]++|{COMMENT})*+")
_CONV_LABEL = token(r"([bfio]|[0-9]{1,2})\b")
_ESCAPE = regex(rb"\\([0-9a-fA-F]{2}|.)")
_ESCAPED = {b"n": 10, b"t": 9}
_RAW_CONV_FIELDS = [
    f"{array}_{part}"
    for array, first, second in (
        ("input", "batch", "feature"),
        ("kernel", "input_feature", "output_feature"),
        ("output", "batch", "feature"),
    )
    for part in (f"{first}_dimension", f"{second}_dimension", "spatial_dimensions")
]
_CONFIGS = ("backend_config", "mhlo.backend_config", "mhlo.attributes")
_FLAT_DICTIONARY = token(r"\{[^{}\n]{0,300}+\}")
_MOST_REMEMBERED = 1 << 13
_seen: dict[Any, Any] = {}  # what pieces of text have parsed to, in any program of this process


def unescaped(text: str) -> str:
    return unescape(text, _ESCAPE, lambda code: int(code, 16) if len(code) == 2 else _ESCAPED.get(code, code[0]))


@lru_cache(maxsize=4096)
def plain_tensor(text: str) -> Shape | None:
    """The type that matched `TENSOR`; None if it is at fault, which the longer way will explain."""
    *sizes, element = re.split(r"(?<=[0-9])x", text[len("tensor<") : -1])
    if element not in _ELEMENTS or not all(size.isdecimal() for size in sizes):
        return None
    dims = list(map(int, sizes))
    return Shape(_ELEMENTS[element], dims) if math.prod(filter(None, dims)) <= MAX_ELEMENTS else None


class AttributeParser(Lexer):
    def __init__(self, source: Source, start: int = 0) -> None:
        super().__init__(source, start)
        self.stand_ins = literals.StandIns()
        self.resources: dict[str, Any] = {}
        self.aliases: dict[str, Any] = {}
        self.type_aliases: dict[str, AnyShape] = {}
        self.has_unknown_sizes = False
        self.borrowed = 0  # how many constants have had values from outside their own text
        self.seen = _seen

    def remember(self, text: Any, meaning: Any) -> None:
        if len(self.seen) >= _MOST_REMEMBERED:
            self.seen.clear()
        self.seen[text] = meaning

    def stop_sharing(self) -> None:
        """From here on, text may mean what it would not in another program."""
        if self.seen is _seen:
            self.seen = {}

    def type(self) -> AnyShape:
        start = self.pos
        if (plain := _TENSOR.match(self.text, start)) and (shape := plain_tensor(plain[1])):
            self.pos = plain.end()
            return shape
        if self.at("tensor"):
            return self._tensor()
        if self.accept("tuple"):
            return check_tuple(TupleShape(tuple(self.sequence("<>", self.type))))
        if self.accept("!stablehlo.future"):
            return tuple_unless_one(self.sequence("<>", self.type))
        if self.match(_TOKEN):
            return TOKEN
        if (alias := self.match(_ALIAS)) and alias[1] in self.type_aliases:
            return self.type_aliases[alias[1]]
        self.pos = start
        return Shape(self._element("a type"))

    def signature(self) -> FunctionType:
        """`(types) -> type`, or `(types) -> (types)`."""
        operands = self.sequence("()", self.type)
        self.expect("->")
        return operands, self.result_types()

    def result_types(self) -> list[AnyShape]:
        return self.sequence("()", self.type) if self.at("(") else [self.type()]

    def _tensor(self) -> Shape:
        start = self.pos
        self.expect("tensor")
        self.expect("<")
        if self.at("*"):
            raise UnsupportedError("a tensor of unknown rank is not supported", self.span(self.pos))
        dims = [UNKNOWN if "?" in size else int(size) for size in self.take(_SIZES, "sizes")[1].split("x")[:-1]]
        dtype = self._element("an element type")
        bounds = self._bounds(len(dims)) if self.accept(",") else [UNKNOWN] * len(dims)
        self.expect(">")
        dynamic = tuple(d for d, size in enumerate(dims) if size == UNKNOWN and bounds[d] != UNKNOWN)
        dims = [bound if size == UNKNOWN else size for size, bound in zip(dims, bounds)]
        if UNKNOWN in dims:
            self.has_unknown_sizes = True
            self.stop_sharing()
        return checked_shape(dtype, dims, self.span(start), dynamic)

    def _element(self, what: str) -> DType:
        start = self.pos
        name = "".join(self.take(_ELEMENT, what)[1].split())
        if name.startswith("!quant."):
            raise UnsupportedError(f"the quantised type {name} is not supported", self.span(start))
        if name not in _ELEMENTS:
            self.pos = start
            raise self.expected(what)
        return _ELEMENTS[name]

    def _bounds(self, rank: int) -> list[int]:
        start = self.pos
        if not self.match(_BOUNDS):
            raise UnsupportedError("the only tensor encoding supported is #stablehlo.bounds", self.span(start))
        older = self.at("[")
        bounds = self.sequence("[]" if older else "<>", lambda: UNKNOWN if self.accept("?") else self.integer())
        if older:
            self.expect(">")
        if len(bounds) != rank or min(bounds, default=0) < UNKNOWN:
            raise ParseError(f"expected a bound or '?' for each of {rank} axes", self.span(start))
        return bounds

    def string(self) -> str:
        return unescaped(self.quoted())

    def symbol(self) -> str:
        found = self.take(_SYMBOL, "a symbol, such as @main")
        return found[1] or unescaped(found[2][1:-1])

    def attribute(self) -> Any:
        if integers := self.match(_INTEGERS):
            return list(map(int, integers[1].split(","))) if integers[1] else []
        match self.text[self.pos : self.pos + 1]:
            case "[":
                return self.sequence("[]", self.attribute)
            case "{":
                return self.dictionary()
            case "<":
                return self.dictionary("<>") if _FIELDS.match(self.text, self.pos) else self.bracketed()
            case "(":
                return self.signature()
            case '"':
                return self.string()
            case "@":
                return self.symbol()
            case "#":
                return self._dialect_attribute()
        if self.at(("tensor<", "tuple<", "complex<", "!")):
            return self.type()
        return self._number(number) if (number := self.match(_NUMBER)) else self._keyword_attribute()

    def dictionary(self, brackets: Sequence[str] = "{}") -> dict[str, Any]:
        flat = _FLAT_DICTIONARY.match(self.text, self.pos) if brackets == "{}" else None
        if flat and (entries := self.seen.get(flat[0])):
            self.pos = flat.end()
            return dict(entries)
        borrowed, entries = self.borrowed, self.sequence(brackets, self._entry)
        if flat and self.pos == flat.end() and borrowed == self.borrowed:
            self.remember(flat[0], entries)
        return dict(entries)

    def config(self) -> Config:
        start = self.pos
        text = self.bracketed()
        self.pos = start
        return Config(text, _frozen(self.dictionary()).items)

    def _entry(self) -> tuple[str, Any]:
        if self.at('""'):
            raise self.expected("an attribute's name")
        name = self.string() if self.at('"') else self.word()
        if not self.accept("="):
            return name, True
        return name, self.config() if name in _CONFIGS and self.at("{") else self.attribute()

    def _number(self, found: re.Match[str]) -> int | float:
        return self._number_and_type(found)[0]

    def _number_and_type(self, found: re.Match[str]) -> tuple[int | float, DType | None]:
        text, after = found[1], self.pos
        # In a pretty form, the colon after a number may be the one before the op's own types.
        named = self.accept(":") and self.match(_ELEMENT)
        dtype = _ELEMENTS.get(named[1]) if named else None
        if dtype is None:
            self.pos = after
        elif dtype.is_float:
            return float(literals.parse_array(text, Shape(dtype), self.span(found.start()))), dtype
        return float(text) if found[2] else int(text, 16 if "x" in text else 10), dtype

    def _keyword_attribute(self) -> Any:
        start = self.pos
        if not self.text[start : start + 1].isalpha():
            raise self.expected("an attribute")
        word = self.word()
        if word in ("dense", "dense_resource", "opaque"):
            return self._dense(word, start)
        if word == "array":
            return self._array()
        if self.at("<") or (word == "loc" and self.at("(")):
            return word + self.bracketed()
        return {"true": True, "false": False, "unit": True}.get(word, word)

    def _array(self) -> list[Any]:
        self.expect("<")
        self._element("an element type")
        if self.at(":"):
            return self.sequence(":>", self.attribute)
        self.expect(">")
        return []

    def _dense(self, keyword: str, start: int) -> Dense:
        self.expect("<")
        is_hex, first = self.at('"'), self.pos
        last = self.text.find(">", first) if is_hex else _ELEMENTS_END.match(self.text, first).end()  # type: ignore[union-attr]
        self.move_to(len(self.text) if last < 0 else last)
        self.expect(">")
        self.expect(":")
        shape, span = self.type(), Span(self.source, start, last + 1)
        if not isinstance(shape, Shape) or UNKNOWN in shape.dims or shape.dynamic or shape == TOKEN:
            raise ParseError(f"a constant must be an array of known sizes, not {shape}", span)
        if keyword == "dense" and is_hex:
            data = literals.hex_bytes(Span(self.source, first, self.text.rfind('"', first, last) + 1))
            return Dense(shape, literals.from_bytes(data, shape, span))
        text = without_comments(self.text[first:last]).strip()
        if keyword != "dense":  # `opaque` is how an elided constant used to be printed
            return Dense(shape, self._resource(text, shape, span))
        is_splat = text and not text.startswith("[")
        return Dense(shape, literals.parse_array(text, shape.with_dims(()) if is_splat else shape, span))

    def _resource(self, name: str, shape: Shape, span: Span) -> Any:
        self.borrowed += 1
        if name not in self.resources and name in self._blobs:
            self.resources[name] = literals.hex_bytes(self._blobs[name])[4:]  # the first four give an alignment
        if name not in self.resources:
            return self.stand_ins.next(shape, span)
        return literals.from_bytes(self.resources[name], shape, span)

    @cached
    def _blobs(self) -> dict[str, Span]:
        """The resources at the end of the text."""
        trailer = self.text.rfind("{-#")
        blobs = () if trailer < 0 else _BLOB.finditer(self.text, trailer)
        return {blob[1]: Span(self.source, *blob.span(2)) for blob in blobs}

    def _dialect_attribute(self) -> Any:
        start = self.pos
        name = self.take(_ALIAS, "an attribute")[1]
        if not self.at("<"):
            if name not in self.aliases and not name.startswith("#loc"):
                raise ParseError(f"{name} is not defined", self.span(start))
            return self.aliases.get(name, name)
        if enum := self.match(_ENUM):
            return enum[1]
        if not name.startswith(("#stablehlo.", "#chlo.", "#mhlo.")) or name.endswith("_mesh_axes"):
            return name + self.bracketed()
        if name.endswith(".conv"):
            self.expect("<")
            return self._raw_conv_axes() if self.at("raw") else self.conv_axes(">")
        return self.attribute()

    def _raw_conv_axes(self) -> ConvAxes:
        start, fields = self.pos, self.dictionary(("raw", ">"))
        parts: list[Any] = []
        for name in _RAW_CONV_FIELDS:
            is_list = name.endswith("s")
            axes = fields.get(name, []) if is_list else [fields.get(name, 0)]
            if not isinstance(axes, list) or not all(type(axis) is int for axis in axes):
                wanted = "a list of axes" if is_list else "an axis"
                raise ParseError(f"expected {name} to be {wanted}", self.span(start))
            parts.append(tuple(axes) if is_list else axes[0])
        return ConvAxes(*parts)

    def conv_axes(self, closing: str = "") -> ConvAxes:
        """`[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]`."""
        start, parts = self.pos, []
        for separator in ("x", "->", closing):
            parts.append(self.sequence("[]", lambda: self.take(_CONV_LABEL, "an axis's label")[1]))
            self.expect(separator)
        if (axes := ConvAxes.from_labels(*parts)) is None:
            raise ParseError("expected each of a convolution's axes to be labelled once", self.span(start, self.pos))
        return axes


def _frozen(value: Any) -> Any:
    if isinstance(value, Dense):
        return _frozen(value.as_list(None))
    if isinstance(value, dict):
        return Config("", tuple((name, _frozen(each)) for name, each in value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return str(value) if isinstance(value, Shape | TupleShape) else value
