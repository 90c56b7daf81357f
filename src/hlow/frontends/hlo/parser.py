"""The HLO parser: modules, computations and instructions, with attributes by the op table. In XLA: HloParser."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import field
from typing import Any

from hlow.errors import ParseError, ShapeError, Source, Span, UnsupportedError
from hlow.frontends import literals, shardings
from hlow.frontends.hlo import manual, spellings
from hlow.frontends.hlo.values import ARRAY, ValueParser, unescaped
from hlow.frontends.lexer import BLANK, COMMENT, DIGITS, QUOTED, token, without_comments
from hlow.frontends.patterns import regex
from hlow.frontends.shardy import ShardyReader, devices_of
from hlow.frontends.surroundings import end_of_code
from hlow.ir import AnyShape, Computation, Module, Node, Op, Origin, Shape, TupleShape, build, make
from hlow.ir.attributes import Alias, Kind
from hlow.ir.limits import check_expansion, check_size
from hlow.ir.records import dataclass
from hlow.ir.shape_inference import checks
from hlow.ir.shapes import leaf_names
from hlow.ir.sharding import MARKS, ONE_DEVICE, checked_partitioning

_NAME = r"%?([\w.-]++)"
NAME = token(_NAME)
_ASSIGNMENT = token(rf"(ROOT\s{BLANK})?{_NAME}{BLANK}=")
_OPCODE = token(rf"([a-z][\w-]*+){BLANK}\(")
_PLAIN_OPERANDS = token(r"((?:%?[\w.-]++(?:, (?!\))|(?=\))))*+)\)")
_ATTRIBUTE = token(rf",{BLANK}([\w-]++){BLANK}=")
_METADATA = token(rf'\{{((?:{QUOTED}|[^{{}}"]++|\{{[^{{}}]*\}})*+)\}}')
_METADATA_FIELD = regex(rf"\b(op_name|source_file|source_line|stack_frame_id)=({QUOTED}|{DIGITS})|{QUOTED}")
_HEADER = token(r"HloModule\b[ \t]*+(?:/\*.*?\*/[ \t]*+)?%?((?:(?!/[/*])[^\s,])*+)")
_ENTRY = token(r"ENTRY\s")
_TABLE = token(r"(FileNames|FunctionNames|FileLocations|StackFrames)\b(?!\s*[({=])")
_TABLE_ROW = token(rf"({DIGITS})\s+({QUOTED}|\{{[^{{}}]*\}})")
_TABLE_FIELD = regex(rf"\b(\w++)=({DIGITS})")
_SCALAR = token(r"([-+]?nan\(\w+\)|[\w.+-]+|\((?:[^()]|\(\w+\))*+\))")
_DENSE = token(rf"(\{{(?:[^()/]++|{COMMENT}|\((?:[^()]|\(\w+\))*+\))*+)(?=\))")
_ELIDED = token(r"(\{\s*+\.\.\.\s*+\})")
_BATCH_DIMS = regex(r'num_batch_dims="([0-9]{1,2})"')

Metadata = tuple[str, str, int]


def parse_hlo(source: Source, start: int, stand_ins: literals.StandIns) -> Module:
    return _HloParser(source, start, stand_ins).module()


@dataclass
class _Body:
    """A computation so far."""

    named: dict[str, Node] = field(default_factory=dict)
    parameters: dict[int, Node] = field(default_factory=dict)
    keep: list[Node] = field(default_factory=list)


class _HloParser(ValueParser):
    def __init__(self, source: Source, start: int, stand_ins: literals.StandIns) -> None:
        super().__init__(source, start)
        self.stand_ins = stand_ins
        self.computations: dict[str, Computation] = {}
        self.file_names: dict[str, str] = {}
        self.tables: dict[tuple[str, str], dict[str, str]] = {}  # the fields of each row of the stack frames' tables
        self._metadata: dict[str, Metadata] = {}
        self.partitioning, self.shardy = ONE_DEVICE, ShardyReader({}, 1)

    def module(self) -> Module:
        header = self.match(_HEADER)
        aliases: tuple[Alias, ...] = ()
        counts = {"replica_count": 1, "num_partitions": 1}
        meshes: dict[str, str] = {}
        while header and (attribute := self.match(_ATTRIBUTE)):
            if attribute[1] == "input_output_alias":
                aliases = self.aliases()
            elif attribute[1] in counts:
                counts[attribute[1]] = self.integer()
            elif attribute[1] == "frontend_attributes":
                meshes = manual.meshes_in(self.raw_value())
            else:
                self.skip_value()
        replicas, partitions = counts.values()
        if partitions == 1 and shardings.has_manual_edges(self.text):  # what JAX prints leaves the count out
            partitions = max(shardings.declared_partitions(self.text), devices_of(meshes))
        is_automatic = partitions > 1 and shardings.is_unpartitioned(self.text)
        self.partitioning = partitioning = checked_partitioning(replicas, partitions, is_automatic)
        self.shardy = ShardyReader(meshes, partitions)
        entry = self._computations()
        manual.refuse_nesting(self.computations)
        try:
            checks.aliases(aliases, entry.parameter_shapes, entry.result_shape, "input_output_alias")
        except ShapeError as error:
            raise ShapeError(error.message, self.span(self.text.find("input_output_alias"))) from None
        name = header[1] if header and header[1] else entry.name
        return Module(name, entry, _input_names(entry), aliases=aliases, partitioning=partitioning)

    def _computations(self) -> Computation:
        """Read them all, and give the entry: the one so marked, else the last."""
        entry = last = None
        end = end_of_code(self.text, self.pos)
        while self.pos < end or last is None:
            start = self.pos
            if table := self.match(_TABLE):
                self._table(table[1])
            elif _ASSIGNMENT.match(self.text, start):
                last = self._instructions("main", closing="")
            elif self.match(_HEADER):
                raise ParseError("expected one module, but a second starts here", self.span(start))
            elif self.match(_ENTRY):
                if entry is not None:
                    raise ParseError("a module has only one ENTRY", self.span(start))
                entry = last = self._named_computation()
            else:
                last = self._named_computation()
        return entry or last

    def _table(self, name: str) -> None:
        while row := self.match(_TABLE_ROW):
            if name == "FileNames":
                self.file_names[row[1]] = unescaped(row[2][1:-1])
            else:
                self.tables[name, row[1]] = dict(_TABLE_FIELD.findall(row[2]))

    def _named_computation(self) -> Computation:
        start = self.pos
        name = "main" if self.at("{") else self.take(NAME, "a computation")[1]
        if name in self.computations:
            raise ParseError(f"the computation {name} is defined twice", self.span(start))
        signature = self._signature() if self.at("(") else None
        computation = self.computations[name] = self._braced(name)
        found = TupleShape(computation.parameter_shapes), computation.result_shape
        if signature not in (None, found):
            raise ShapeError(f"{name} is {found[0]} -> {found[1]}, which its signature must say", self.span(start))
        while self.match(_ATTRIBUTE):
            self.skip_value()
        return computation

    def _signature(self) -> tuple[TupleShape, AnyShape]:
        def parameter() -> AnyShape:
            self.take(NAME, "a parameter's name")
            self.expect(":")
            return self.shape()

        parameters = TupleShape(tuple(self.sequence("()", parameter)))
        self.expect("->")
        return parameters, self.shape()

    def _braced(self, name: str) -> Computation:
        self.descend()
        self.expect("{")
        computation = self._instructions(name, closing="}")
        self.expect("}")
        self.depth -= 1
        return computation

    def _instructions(self, name: str, closing: str) -> Computation:
        body, start, text = _Body(), self.pos, self.text
        root = last = None
        expected = "an instruction, such as `y = f32[2] negate(x)`" + (" or '}'" if closing else "")
        while last is None or text[self.pos : self.pos + 1] != closing:
            head = self.take(_ASSIGNMENT, expected)
            if head[2] in body.named:
                raise ParseError(f"{head[2]} is defined twice", self.span(head.start(2)))
            last = body.named[head[2]] = self._instruction(head[2], body)
            if head[1]:
                if root is not None:
                    raise ParseError("a computation has only one ROOT", self.span(head.start()))
                root = last
        if missing := [i for i in range(len(body.parameters)) if i not in body.parameters]:
            raise ParseError(f"{name} has no parameter({missing[0]}), but has later ones", self.span(start))
        computation = Computation(name, [x for _, x in sorted(body.parameters.items())], root or last, body.keep)
        check_expansion(*computation.extent, self.span(start))
        return computation

    def _instruction(self, name: str, body: _Body) -> Node:
        start = self.pos
        shape = self.shape() if self.at("(") or ARRAY.match(self.text, start) else None
        found = self.take(_OPCODE, "an op and its operands, such as add(x, y)")
        opcode, span = found[1], Span(self.source, *found.span(1))
        op = spellings.OPS.get(opcode)
        try:
            if op is None:
                return self._later_step(opcode, shape, span, body)
            if op is Op.PARAMETER or op is Op.CONSTANT:
                return self._leaf(op, name, shape, span, body)
            operands = self._operands(body)
            attrs, metadata = self._attributes(op)
            sharding, notes = attrs.pop("sharding", ""), attrs.pop("notes", None)
            if notes and attrs.get("custom_call_target") in shardings.SHARDY_EDGES:
                return manual.edge(attrs["custom_call_target"], operands, notes, self.shardy, span)
            if opcode.endswith("-start"):
                shape = spellings.result_of_start(opcode, shape)
            operands = spellings.respelled(opcode, op, shape, operands, attrs)
            node = make(op, *operands, shape=shape, origin=Origin(name, span, *metadata), **attrs)
        except ShapeError as error:
            if error.span not in (None, span):
                raise
            raise ShapeError(error.message, self._span_of(error.attr, start, span), attr=error.attr) from None
        for leaf in node.type.leaves() if shape is None else ():
            check_size(leaf, span)
        if sharding and op is Op.CUSTOM_CALL:
            node = self._with_own_sharding(node, sharding, span)
        if node.has_effects:
            body.keep.append(node)
        return node if node.attrs.get("sharding") else self._constrained(node, sharding, span, body)

    def _with_own_sharding(self, call: Node, text: str, span: Span) -> Node:
        if call.attrs["custom_call_target"] in MARKS and isinstance(call.type, Shape):
            (sharding,) = shardings.read_shardings(text, [call.type], self.partitioning.partitions, span)
            return call.with_attrs(sharding=sharding)
        return call.with_attrs(sharding=shardings.only_device(text))

    def _constrained(self, node: Node, text: str, span: Span, body: _Body) -> Node:
        """A parameter's sharding is part of the program's signature, so it is kept even if nothing uses it."""
        if not text:
            return node
        given = shardings.read_shardings(text, shardings.parts_of(node.type), self.partitioning.partitions, span)
        node = shardings.all_constrained(node, given, is_kept=node.op is Op.PARAMETER)
        body.keep.append(node)
        return node

    def _span_of(self, attr: str | None, start: int, opcode: Span) -> Span:
        if attr == "shape" and start < opcode.start:
            return self.span(start, start + len(self.text[start : opcode.start].rstrip()))
        pattern = re.compile(rf"\b{re.escape(attr or '')}\s*=\s*(?:\{{[^{{}}]*\}}|[^\s,]*)")
        found = attr and pattern.search(self.text, opcode.end, self.pos)
        return self.span(*found.span()) if found else opcode

    def _later_step(self, opcode: str, shape: AnyShape | None, span: Span, body: _Body) -> Node:
        if opcode not in spellings.LATER_STEPS:
            raise UnsupportedError(f"the op {opcode} is not supported", span)
        operands = self._operands(body)
        while self.match(_ATTRIBUTE):
            self.skip_value()
        if len(operands) != 1 or (opcode.endswith("done") and shape not in (None, operands[0].type)):
            raise ShapeError(f"{opcode} must take one asynchronous op, and give its result")
        return operands[0]

    def _leaf(self, op: Op, name: str, shape: AnyShape | None, span: Span, body: _Body) -> Node:
        if shape is None:
            raise ParseError(f"expected a shape before {op}", span)
        if op is Op.CONSTANT:
            if shape.holds_token:
                raise ShapeError("a token cannot be a constant")
            node = self._literal(shape, last=True)
        else:
            start, number = self.pos, self.integer()
            if number < 0 or number in body.parameters:
                raise ParseError("expected each parameter to have a number of its own, from 0", self.span(start))
            node = body.parameters[number] = build.parameter(number, shape)
        self.expect(")")
        attrs, metadata = self._attributes(Op.TUPLE)
        node.origin = Origin(name, span, *metadata)
        return self._constrained(node, attrs.get("sharding", ""), span, body)

    def _literal(self, shape: AnyShape, *, last: bool = False) -> Node:
        """`last` says that a parenthesis follows, so that the end can be found without counting braces."""
        if elided := self.match(_ELIDED):
            return self._stand_in(shape, self.span(*elided.span(1)))
        if isinstance(shape, TupleShape):
            self.expect("(")
            parts = []
            for element in shape.elements:
                parts.append(self._literal(element))
                self.accept(",")
            self.expect(")")
            return build.tuple_of(parts)
        self.match(ARRAY)  # older dumps repeat the shape
        start = self.pos
        if not self.at("{"):
            text = self.take(_SCALAR, f"a constant of {shape}")[1]
        else:
            text = self.take(_DENSE, "a constant in braces, then ')'")[1] if last else self.bracketed()
        span = self.span(start, start + len(text))
        if "..." in text and "..." in without_comments(text):  # cut short by hand
            return self._stand_in(shape, span)
        return Node(Op.CONSTANT, (), {"value": literals.parse_array(text, shape, span)}, shape)

    def _stand_in(self, shape: AnyShape, span: Span) -> Node:
        if isinstance(shape, TupleShape):
            return build.tuple_of(self._stand_in(element, span) for element in shape.elements)
        return Node(Op.CONSTANT, (), {"value": self.stand_ins.next(shape, span)}, shape)

    def _operands(self, body: _Body) -> list[Node]:
        start, named = self.pos, body.named
        if plain := self.match(_PLAIN_OPERANDS):
            try:
                return [named[name] for name in plain[1].replace("%", "").split(", ")] if plain[1] else []
            except KeyError:
                self.pos = start  # the longer way says which
        operands: list[Node] = []
        while not self.accept(")"):
            if operands and not self.accept(","):
                raise self.expected("',' or ')'")
            operands.append(self._operand(body))
        return operands

    def _operand(self, body: _Body) -> Node:
        start = self.pos
        shape = self.shape() if self.at("(") or ARRAY.match(self.text, start) else None
        if _OPCODE.match(self.text, self.pos):
            self.pos = start
            self.descend()
            node = self._instruction("", body)
            self.depth -= 1
            return node
        found = self.take(NAME, "an operand")
        if found[1] not in body.named:
            raise ParseError(f"{found[1]} is not defined", self.span(found.start()))
        node = body.named[found[1]]
        # An asynchronous start stands for its result, so it is not of the type that it is written with.
        is_started = node.span is not None and self.text.endswith("-start", 0, node.span.end)
        if shape not in (None, node.type) and not is_started:
            raise ShapeError(f"{found[1]} is {node.type}, not {shape}", self.span(start, found.end(1)))
        return node

    def _attributes(self, op: Op) -> tuple[dict[str, Any], Metadata]:
        attrs: dict[str, Any] = {}
        metadata = "", "", 0
        while found := self.match(_ATTRIBUTE):
            name = found[1]
            if name == "metadata":
                metadata = self._read_metadata()
            elif name in ("sharding", "frontend_attributes"):
                attrs |= self._for_the_partitioner(op, name)
            elif (
                attr := op.row.attrs.get(name) or spellings.OTHER_ATTRS.get(op, {}).get(name)
            ) and attr.kind in _READERS:
                if name in attrs:
                    raise ParseError(f"{name} is given twice", self.span(found.start(1)))
                attrs[name] = _READERS[attr.kind](self)
            elif spellings.is_hint(op, name):
                self.skip_value()
            else:
                known = f"; {op} takes {', '.join(op.row.attrs)}" if op.row.attrs else ""
                raise ParseError(f"there is no attribute {name} here{known}", self.span(found.start(1)))
        return attrs, metadata

    def _for_the_partitioner(self, op: Op, name: str) -> dict[str, Any]:
        """In any other program than one that is yet to be partitioned, these are only notes."""
        text = self.raw_value()
        if not self.partitioning.is_automatic:
            return {}
        if name == "sharding":
            return {name: text}
        if op is not Op.CUSTOM_CALL:
            return {}
        found = _BATCH_DIMS.search(text)
        return {"notes": manual.notes_in(text)} | ({"num_batch_dims": int(found[1])} if found else {})

    def _read_metadata(self) -> Metadata:
        text = self.take(_METADATA, "metadata in braces")[1]
        if text not in self._metadata:
            fields = dict(_METADATA_FIELD.findall(text))
            name, file = (unescaped(fields.get(key, "")[1:-1]) for key in ("op_name", "source_file"))
            frame = self.tables.get(("StackFrames", fields.get("stack_frame_id", "")), {})
            place = self.tables.get(("FileLocations", frame.get("file_location_id", "")), {})
            file = file or self.file_names.get(place.get("file_name_id", ""), "")
            line = fields.get("source_line") or place.get("line", "")
            self._metadata[text] = name, file, int(line) if line.isdigit() else 0
        return self._metadata[text]

    def callee(self) -> Computation:
        if self.at("{"):
            return self._braced("region")
        found = self.take(NAME, "a computation's name")
        if found[1] not in self.computations:
            raise ParseError(f"the computation {found[1]} is not defined above", self.span(found.start()))
        return self.computations[found[1]]


def _input_names(entry: Computation) -> tuple[str, ...]:
    """JAX gives a parameter's name as its metadata."""
    labels = [x.origin.op_name if x.origin else "" for x in entry.parameters]
    return leaf_names(labels, entry.parameter_shapes)


_READERS: dict[Kind, Callable[[_HloParser], Any]] = {
    Kind.INT: _HloParser.integer,
    Kind.FLOAT: _HloParser.number,
    Kind.BOOL: _HloParser.boolean,
    Kind.WORD: _HloParser.word,
    Kind.STRING: _HloParser.string,
    Kind.INTS: _HloParser.integers,
    Kind.WORDS: _HloParser.words,
    Kind.GROUPS: _HloParser.groups,
    Kind.SHAPES: _HloParser.shapes,
    Kind.SLICE: _HloParser.ranges,
    Kind.PADDING: _HloParser.padding,
    Kind.WINDOW: _HloParser.window,
    Kind.DIM_LABELS: _HloParser.dim_labels,
    Kind.ALIASING: _HloParser.aliases,
    Kind.CONFIG: _HloParser.config,
    Kind.COMPUTATION: _HloParser.callee,
    Kind.COMPUTATIONS: lambda parser: tuple(parser.sequence("{}", parser.callee)),
}
