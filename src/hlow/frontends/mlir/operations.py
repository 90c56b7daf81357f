"""The parser of MLIR's operations in their generic form, and in the pretty form that most share.

That form is operands and `name = value` pairs, a dictionary, then types.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from hlow.errors import ParseError, Source, UnsupportedError
from hlow.frontends.lexer import BLANK, QUOTED, token
from hlow.frontends.mlir.attributes import TENSOR, AttributeParser, plain_tensor
from hlow.frontends.mlir.tree import Argument, Operation, Region
from hlow.frontends.patterns import regex
from hlow.ir import AnyShape

_DIALECTS = ("stablehlo.", "chlo.", "func.", "builtin.", "sdy.", "check.", "mhlo.", "arith.constant")
_NAME = r"%[\w.$-]++"
_USE = rf"{_NAME}(?:#[0-9]++)?+"
_RESULT = rf"{_NAME}(?:\s*+:\s*+[0-9]{{1,6}})?+"
# The operands are taken here only where they are spelled as MLIR prints them.
_HEAD = token(
    rf"(?:({_RESULT}(?:\s*+,\s*+{_RESULT})*+){BLANK}={BLANK})?"
    rf'(?:([A-Za-z_][\w.]*+)(?: ({_USE}(?:, {_USE})*+))?|"([\w.-]+)")'
)
# An op alone on its line: its one result, if it has any, and the rest.
_LINE = regex(rf"(?:({_NAME}) = )?+([a-z].{{1,700}}+)\n\s*+(?=%|return |stablehlo\.return |\}})")
# The first result of an op is known by the op's own name.
_OPERAND = regex(rf"({_NAME}(?:#[1-9][0-9]*+)?+)(?:#0)?+")
# The two commonest ways to give an op's types, as MLIR prints them: one for all, or a signature with one result.
_PLAIN_TYPES = token(rf": (?:\(({TENSOR}(?:, {TENSOR})*+)\) -> )?+({TENSOR})(?!{BLANK}[,-])")
_PLAIN_ARGUMENT = regex(rf"({_NAME}): ({TENSOR})(?=[,)])")
_VALUE = token(f"({_USE})")
_BLOCK = token(r"\^[\w.$-]+")
_FLAT = rf'{QUOTED}|[^()"]++'
KEY = token(rf"([A-Za-z_]\w*+){BLANK}=")
LOC = regex(r"loc\s*+\(")
LOCATION = token(rf"loc\(((?:{_FLAT}|\((?:{_FLAT})*+\))*+)\)")


class OperationParser(AttributeParser):
    special_forms: ClassVar[Mapping[str, Callable[[Any, Operation], None]]] = {}

    def __init__(self, source: Source, start: int) -> None:
        super().__init__(source, start)
        self._types_start = 0  # of the last op

    def operation(self) -> Operation:
        """Most lines repeat an earlier one but for their names, and then share its attributes and types."""
        line = _LINE.match(self.text, self.pos)
        if line is None:
            return self._new_operation()
        result, rest = line.groups()
        rest, _, location = rest.partition(" loc(#")
        if location and not (location[:-1].isalnum() and location[-1] == ")"):
            return self._new_operation()
        parts = _OPERAND.split(rest)
        results, operands, form = [result] if result else [], parts[1::2], (not result, *parts[::2])
        start, end, alias = line.start(2), line.end(), location and f"#{location[:-1]}"
        if like := self.seen.get(form):
            self.pos = end
            types = like.operand_types, like.types
            return Operation(like.name, start, results, operands, like.attrs, (), *types, alias, end, like)
        # Most of the others repeat all but their types.
        head, has_types, _ = parts[-1].rpartition(" : ")
        untyped, colon, borrowed = (*form[:-1], head, None), start + rest.rfind(" : ") + 1, self.borrowed
        if has_types and (like := self.seen.get(untyped)):
            self.pos, op = colon, Operation(like.name, start, results, operands, like.attrs)
            self.types(op)
            self._finish(op)
        else:
            op = self._new_operation()
        if (
            (op.end, op.operands, op.location) == (end, operands, alias)
            and not op.regions
            and borrowed == self.borrowed
        ):
            self.remember(form, op)
            if has_types and self._types_start == colon:
                self.remember(untyped, op)
        return op

    def _new_operation(self) -> Operation:
        head = self.take(_HEAD, "an operation")
        results, pretty, operands, generic = head.groups()
        names = [] if results is None else self._result_names(results)
        op = Operation(pretty or generic, head.start(2 if pretty else 4), names, _OPERAND.findall(operands or ""), {})
        if "." in op.name and not op.name.startswith(_DIALECTS):  # its syntax would be unknown too
            raise UnsupportedError(f"the op {op.name} is not supported", self.span(op.start))
        if pretty:
            self.special_forms.get(pretty, OperationParser.usual_form)(self, op)
        else:
            self.generic_form(op)
        self._finish(op)
        return op

    def _finish(self, op: Operation) -> None:
        if (named := len(op.results)) > len(op.types):
            raise ParseError(f"{op.name} has {len(op.types)} results, but {named} are named", self.span(op.start))
        if self.text.startswith("loc", self.pos):
            op.location = self.location()
        op.end = self.pos

    def _result_names(self, text: str) -> list[str]:
        if ":" not in text and "," not in text:
            return [text]
        names: list[str] = []
        for group in "".join(text.split()).split(","):
            name, _, count = group.partition(":")
            names += [name, *(f"{name}#{i}" for i in range(1, int(count or 1)))]
            if len(names) > len(self.text):
                raise self.expected("a type for each result")
        return names

    def location(self) -> str:
        if not self.text.startswith("loc", self.pos):
            return ""
        if found := self.match(LOCATION):
            return found[1]
        if not LOC.match(self.text, self.pos):
            return ""
        self.expect("loc")
        return self.bracketed()[1:-1]

    def value(self) -> str:
        return self.take(_VALUE, "a value, such as %0")[1].removesuffix("#0")

    def argument(self, attrs: list[dict[str, Any]] | None = None) -> Argument:
        if (plain := _PLAIN_ARGUMENT.match(self.text, self.pos)) and (tensor := plain_tensor(plain[2])):
            self.pos = plain.end()
            if attrs is not None:
                attrs.append({})
            return Argument(plain[1], tensor)
        name = self.value()
        self.expect(":")
        shape = self.type() if attrs is None else self.annotated_type(attrs)
        return Argument(name, shape, self.location())

    def annotated_type(self, attrs: list[dict[str, Any]]) -> AnyShape:
        shape = self.type()
        attrs.append(self.dictionary() if self.at("{") else {})
        return shape

    def region(self, arguments: list[Argument] | None = None) -> Region:
        self.descend()
        self.expect("{")
        if self.at("^") and self.match(_BLOCK):
            arguments = self.sequence("()", self.argument) if self.at("(") else arguments
            self.expect(":")
        operations, text = [], self.text
        while not text.startswith("}", self.pos):
            if text.startswith("^", self.pos):
                raise UnsupportedError("a region with several blocks is not supported", self.span(self.pos))
            operations.append(self.operation())
        self.expect("}")
        self.depth -= 1
        return Region(arguments or [], operations)

    def types(self, op: Operation) -> None:
        """`: (operands) -> results`, `: operands -> results`, or a list that ends with the results' types."""
        self._types_start = self.pos
        op.operand_types, types = self.any_types()
        if op.operand_types is None and len(types) != len(op.results):
            types = types[-len(op.results) :] if op.results else []
        op.types = types

    def any_types(self) -> tuple[list[AnyShape] | None, list[AnyShape]]:
        """Those of the operands, unless the form leaves them out, and those of the results."""
        if plain := _PLAIN_TYPES.match(self.text, self.pos):
            shapes: list[Any] = list(map(plain_tensor, [*(plain[1].split(", ") if plain[1] else ()), plain[2]]))
            if all(shapes):
                self.pos = plain.end()
                return shapes[:-1] or None, shapes[-1:]
        self.expect(":")
        if self.at("("):
            return self.signature()
        types = [self.type()]
        while self.accept(","):
            types.append(self.type())
        return (types, self.result_types()) if self.accept("->") else (None, types)

    def more_attrs(self, op: Operation, keyword: str = "") -> None:
        has_more = self.accept(keyword) if keyword else self.at("{")
        if has_more:
            op.attrs |= self.dictionary()

    def generic_form(self, op: Operation) -> None:
        op.operands = self.sequence("()", self.value)
        if self.accept("<"):
            op.attrs = self.dictionary()
            self.expect(">")
        if self.at("("):
            self.depth -= 1  # the regions count themselves
            op.regions = self.sequence("()", self.region)
            self.depth += 1
        self.more_attrs(op)
        self.types(op)

    def usual_form(self, op: Operation) -> None:
        while not self.text.startswith(":", self.pos):
            if not self.accept(","):
                if self.at("}") and not op.results and not op.operands:
                    return
                self.item(op)
        self.types(op)

    def item(self, op: Operation) -> None:
        """One part of a pretty form. Those with no name are listed under the name ""."""
        if key := self.match(KEY):
            value = self.conv_axes() if key[1] == "dim_numbers" else self.attribute()
            op.attrs[key[1]] = [value, self.attribute()] if self.accept("x") else value
        elif self.at("%"):
            op.operands.append(self.value())
        elif self.at("("):
            self.sequence("()", lambda: self.item(op))
        elif self.at("{"):
            self.more_attrs(op)
        elif self.at(("@", '"', "[", "<", "#")) or self.text[self.pos : self.pos + 1].isupper():
            op.attrs.setdefault("", []).append(self.attribute())
        else:
            raise self.expected("an operand, an attribute, or ':' and the types")
