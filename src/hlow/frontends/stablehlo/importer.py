"""The StableHLO importer: functions and regions become HLO computations. In XLA: ConvertMlirHloToHlo."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlow.errors import ParseError, ShapeError, Span, UnsupportedError
from hlow.frontends.lexer import DIGITS
from hlow.frontends.mlir.locations import Locations
from hlow.frontends.mlir.tree import Operation, Region, Tree
from hlow.frontends.patterns import regex
from hlow.frontends.replica_groups import along_mesh_axes
from hlow.frontends.stablehlo.adaptor import OpAdaptor
from hlow.frontends.stablehlo.shardy import Meshes
from hlow.ir import AnyShape, Computation, Dims, Node, Op, Origin, Shape, TupleShape, build, make
from hlow.ir.attributes import PYTHON_TYPES, Kind
from hlow.ir.limits import check_expansion, check_size
from hlow.ir.shapes import UNKNOWN

_RETURNS = frozenset(["return", "func.return", "stablehlo.return", "mhlo.return", "sdy.return"])
_LONGEST_CHAIN = 3  # a broadcast may take a reshape and a transpose
_LARGEST_FOLD = 256  # elements; shape arithmetic is on scalars and short vectors
_NEVER_FOLDED = frozenset([Op.WHILE, Op.CUSTOM_CALL, Op.REPLICA_ID, Op.PARTITION_ID])
_MESH_GROUPS = regex(
    r"#\w+\.replica_group_mesh_axes<\s*+mesh\s*+=\s*+(.*?),\s*+axes\s*+=\s*+\[([^][]*+)\]\s*+>", re.DOTALL
)
_DEVICE_IDS = regex(r"device_ids\s*+=\s*+(?:dense<)?\[([0-9,\s]*+)\]")

Handler = Callable[["Site"], Node | Sequence[Node]]

_Chain = list[tuple[Op, Mapping[str, Any], AnyShape]]  # instructions, each the only operand of the next
_type_of = attrgetter("type")
_UNSAID = Origin()[5:]  # the fields that only passes fill in
_record: Any = tuple.__new__  # makes a NamedTuple from all its fields, in a third of the time


class Importer:
    """One conversion of a tree.

    Where sizes are symbolic it does shape refinement: a function is converted once for each way that it is called,
    and its sizes are folded to constants. In StableHLO: the pass StablehloRefineShapes.
    """

    def __init__(self, tree: Tree, handlers: Mapping[str, Handler], *, specializing: bool) -> None:
        self.tree = tree
        self.handlers = handlers
        self.specializing = specializing
        self.locations = Locations(tree.locations)
        self.meshes = Meshes(tree)
        self.active: list[Region] = []
        self.setting = repr((specializing, tree.meshes, self.meshes.partitioning))  # all else that a handler may ask
        self._functions: dict[tuple[Any, ...], Computation] = {}
        self._folded: dict[Node, Any] = {}
        self._converted = 0  # operations

    def enter(self, region: Region, span: Span) -> None:
        """A function may be converted again for each call, and those of a few lines can multiply past any bound."""
        self.active.append(region)
        self._converted += len(region.operations)
        check_expansion(len(self.active), self._converted, span)

    def body_of(self, name: str, span: Span | None) -> Region:
        function = self.tree.functions.get(name)
        if function is None or len(function.regions) != 1:
            raise ParseError(f"the function @{name} is not defined", span)
        if any(region is function.regions[0] for region in self.active):
            raise UnsupportedError(f"@{name} calls itself, and recursion is not supported", span)
        return function.regions[0]

    def function(self, name: str, types: Sequence[AnyShape], known: Sequence[Node | None], span: Span) -> Computation:
        """The function for arguments of these types, of which those in `known` are constants."""
        key = (name, tuple(types), tuple(x and x.attrs_key for x in known), self.meshes.manual)
        if key not in self._functions:
            body, function = self.body_of(name, span), self.tree.functions[name]
            scope = RegionScope(self, self.tree.span_of(function))
            parameters = scope.parameters(body, types)
            results = scope.run(body, [x or parameter for x, parameter in zip(known, parameters)])
            self.check_results(function, results)
            self._functions[key] = scope.finish(name, parameters, build.tuple_unless_one(results))
        return self._functions[key]

    def check_results(self, function: Operation, results: Sequence[Node]) -> None:
        signature = function.attrs.get("function_type")
        if not isinstance(signature, tuple) or not isinstance(signature[1], list):
            raise ParseError("a function needs a function_type", self.tree.span_of(function))
        declared, returned = TupleShape(tuple(signature[1])), TupleShape(tuple(x.type for x in results))
        if declared != returned and not declared.admits(returned):
            last = function.regions[0].operations[-1]
            raise ShapeError(f"the function must return {declared}, not {returned}", self.tree.span_of(last))

    def size_constant(self, x: Node) -> Node | None:
        """`x` as a new constant, if it may be a size that was symbolic."""
        if not self.specializing or not isinstance(x.type, Shape) or not x.dtype.is_integer:
            return None
        return None if (value := self.fold(x)) is None else build.constant(value)

    def fold(self, root: Node) -> NDArray[Any] | None:
        """Constant folding, for shape arithmetic: the value of a small node that depends only on constants."""
        from hlow.interpreter import evaluate_node  # few programs need it

        values, stack = self._folded, [root]
        while stack:
            node = stack[-1]
            if node in values:
                stack.pop()
            elif not _is_foldable(node):
                values[node] = None
            elif waiting := [x for x in node.operands if x not in values]:
                stack += waiting
            else:
                operands = [values[x] for x in node.operands]
                values[node] = None if any(x is None for x in operands) else evaluate_node(node, operands)
        return None if values[root] is None else np.asarray(values[root])


def _is_foldable(node: Node) -> bool:
    """Whether it is sure to take little time, and to give the same value on every device."""
    if node.op is Op.PARAMETER or not _is_small_and_pure(node):
        return False
    if any(callee.extent[1] > _LARGEST_FOLD for callee in node.callees):
        return False
    inner = [x for callee in node.callees for each in callee.call_graph() for x in each.nodes]
    return all(_is_small_and_pure(x) and (x.op in (Op.CALL, Op.CONDITIONAL) or not x.op.callee_attrs) for x in inner)


def _is_small_and_pure(node: Node) -> bool:
    if node.op in _NEVER_FOLDED or node.has_effects or "channel_id" in node.attrs or "window" in node.attrs:
        return False
    return all(math.prod(filter(None, x.dims)) <= _LARGEST_FOLD and not x.dynamic for x in node.type.leaves())


class RegionScope:
    """A computation being built: the values that have names, and the instructions that may have effects."""

    def __init__(self, importer: Importer, span: Span) -> None:
        self.importer = importer
        self.span = span
        self.values: dict[str, Node] = {}
        self.keep: list[Node] = []

    def parameters(self, region: Region, types: Sequence[AnyShape] | None = None) -> list[Node]:
        """A parameter for each of the region's arguments, of the types given or else those written."""
        if types is None:
            types = [argument.type for argument in region.arguments]
        self._check_arguments(region, types)
        origins = [Origin(argument.name[1:], self.span) for argument in region.arguments]
        return [build.parameter(i, shape, origin) for i, (shape, origin) in enumerate(zip(types, origins))]

    def _check_arguments(self, region: Region, types: Sequence[AnyShape]) -> None:
        written = [each.type for each in region.arguments]
        if written == types and not self.importer.tree.has_unknown_sizes:
            return
        declared, given = TupleShape(tuple(written)), TupleShape(tuple(types))
        if declared != given and not declared.admits(given):
            raise ShapeError(f"arguments of {declared} are given {given}", self.span)
        if self.importer.tree.has_unknown_sizes:
            _check_settled(given, self.span)

    def finish(self, name: str, parameters: Sequence[Node], root: Node) -> Computation:
        computation = Computation(name, parameters, root, self.keep)
        check_expansion(*computation.extent, self.span)
        return computation

    def run(self, region: Region, arguments: Sequence[Node]) -> list[Node]:
        """Convert the region's operations here, and give what it returns."""
        self._check_arguments(region, [x.type for x in arguments])
        if not region.operations or region.operations[-1].name not in _RETURNS:
            raise ParseError("a function or region must end with a return", self.span)
        self.importer.enter(region, self.span)
        self.values.update(zip([argument.name for argument in region.arguments], arguments))
        self._convert(region.operations[:-1])
        self.importer.active.pop()
        return self.look_up(region.operations[-1].operands, region.operations[-1])

    def inline(self, region: Region, arguments: Sequence[Node]) -> list[Node]:
        """Run a nested region as part of this computation. Its names end with it."""
        inner = RegionScope(self.importer, self.span)
        inner.keep = self.keep
        inner.values = {name: self.values[name] for name in region.captured if name in self.values}
        return inner.run(region, arguments)

    def look_up(self, names: Sequence[str], op: Operation) -> list[Node]:
        values = self.values
        try:
            return [values[name] for name in names]
        except KeyError as error:
            source = self.importer.tree.source
            use = re.compile(re.escape(error.args[0]) + r"(?![\w.$-])").search(source.text, op.start)
            span = Span(source, *use.span()) if use else self.importer.tree.span_of(op)
            raise ParseError(f"{error.args[0]} is not defined", span) from None

    def _convert(self, operations: Sequence[Operation]) -> None:
        importer, values = self.importer, self.values
        source, locations, has_free_axes = importer.tree.source, importer.locations, importer.meshes.has_free_axes
        for op in operations:
            names, operands = op.results, self.look_up(op.operands, op)
            span = _record(Span, (source, op.start, op.start + len(op.name)))
            origin = _record(Origin, (names[0][1:] if names else "", span, *locations[op.location], *_UNSAID))
            results = self._instructions_for(op, operands, span, origin)
            if has_free_axes and op.name != "stablehlo.custom_call":  # that handler reads its own
                results = importer.meshes.constrained(results, op.attrs, span)
            for name, node in zip(names, results):
                if name in values:
                    raise ParseError(f"{name} is defined twice", span)
                values[name] = node

    def _instructions_for(self, op: Operation, operands: list[Node], span: Span, origin: Origin) -> Sequence[Node]:
        """Ops that are written alike convert alike, on operands of the same types."""
        first, given = op.like or op, (self.importer.setting, *map(_type_of, operands))
        if (known := first.conversion) and known[0] == given:
            made = tuple(operands)
            for like, attrs, shape in known[1]:
                made = (Node(like, made, attrs, shape, origin),)
            return made
        results = self._results_of(Site(self, op, operands, span, origin))
        is_plain = len(results) == 1 and not op.regions and not op.name.startswith("sdy.")
        if is_plain and (chain := _chain(tuple(operands), results[0])):
            first.conversion = given, chain
        return results

    def _results_of(self, site: Site) -> Sequence[Node]:
        op, span = site.op, site.span
        handler = self.importer.handlers.get(op.name)
        if handler is None:
            raise UnsupportedError(f"the op {op.name} is not supported", span)
        try:
            if op.operand_types is not None:
                _check_types("operands", op.operand_types, site.operands)
            results = handler(site)
            if isinstance(results, Node):
                results = [results] if len(op.types) == 1 else build.elements(results)
            _check_types("results", op.types, results)
        except ShapeError as error:
            if error.span not in (None, span):
                raise
            message = error.message if error.span else f"{op.name}: {error.message}"
            raise ShapeError(message, site.span_of(error.attr), attr=error.attr) from None
        if op.results and len(op.results) != len(results):
            raise ParseError(f"{op.name} has {len(results)} results, but {len(op.results)} are named", span)
        for node in results:
            if self.importer.tree.has_unknown_sizes:
                _check_settled(node.type, span)
            node.origin = node.origin or site.origin
        return results


class Site(OpAdaptor):
    """An operation at the place where it is converted. A handler reads it, and emits HLO instructions through it."""

    __slots__ = ("importer", "origin", "scope")

    def __init__(self, scope: RegionScope, op: Operation, operands: list[Node], span: Span, origin: Origin) -> None:
        super().__init__(op, operands, span)
        self.importer, self.scope, self.origin = scope.importer, scope, origin

    def known(self, x: Node, role: str, length: int | None = None) -> Dims:
        """The integers in an operand that has to be known when compiling."""
        if not x.dtype.is_integer or length not in (None, x.shape.size):
            raise ShapeError(f"{role} must be {length or 'some'} integers, not {x.type}")
        if (value := self.importer.fold(x)) is None:
            message = f"{self.op.name}: {role} must follow from constants and the shapes of the arguments"
            raise UnsupportedError(f"{message}; an unbounded dynamic shape is not supported", self.span)
        return tuple(value.ravel().tolist())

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
        if name == "index_vector_dim":
            return self.get(name, int, 0)  # and this, when it is 0
        if kind is Kind.GROUPS:
            return self._groups(name)
        if kind is Kind.FLOAT:
            return self.number(name, default)
        return self.get(name, PYTHON_TYPES[kind], default)

    def _groups(self, name: str) -> tuple[Dims, ...]:
        written = self.attrs.get(name)
        if isinstance(written, str) and (found := _MESH_GROUPS.fullmatch(written)):
            mesh = self.importer.tree.meshes.get(found[1].strip("@ "), found[1])
            listed = _DEVICE_IDS.search(mesh)
            devices = [int(number) for number in re.findall(DIGITS, listed[1])] if listed else []
            return along_mesh_axes(mesh, found[2], devices, self.span_of(name))
        return tuple(tuple(i for i in row if i != -1) for row in self.rows(name, ()))  # -1 pads a short group


def _chain(operands: tuple[Node, ...], node: Node) -> _Chain | None:
    """The few instructions that lead from `operands` to `node`, if they call nothing that is written elsewhere."""
    chain: _Chain = []
    while not node.op.may_have_effects or node.op is Op.REDUCE:
        chain.insert(0, (node.op, node.attrs, node.type))
        if node.operands == operands:
            return chain
        if len(node.operands) != 1 or len(chain) == _LONGEST_CHAIN:
            break
        (node,) = node.operands
    return None


def _check_types(role: str, written: Sequence[AnyShape], nodes: Sequence[Node]) -> None:
    types = [x.type for x in nodes]
    if types == written:
        return
    declared, found = TupleShape(tuple(written)), TupleShape(tuple(types))
    if not declared.admits(found):
        raise ShapeError(f"the {role} are {found}, not {declared}", attr="shape" if role == "results" else None)


def _check_settled(shape: AnyShape, span: Span | None) -> None:
    if any(UNKNOWN in check_size(leaf, span).dims for leaf in shape.leaves()):
        raise UnsupportedError(f"{shape} is an unbounded dynamic shape that the arguments do not settle", span)
