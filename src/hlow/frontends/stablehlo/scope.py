"""Functions and regions as computations."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlow.errors import ParseError, ShapeError, Span, UnsupportedError
from hlow.frontends.mlir.locations import Locations
from hlow.frontends.mlir.tree import Operation, Region, Tree
from hlow.frontends.stablehlo.shards import Shards
from hlow.frontends.stablehlo.site import Handler, Site
from hlow.ir import AnyShape, Computation, Module, Node, Op, Origin, Shape, TupleShape, build
from hlow.ir.limits import check_expansion, check_size
from hlow.ir.shapes import UNKNOWN

_RETURNS = frozenset(["return", "func.return", "stablehlo.return", "mhlo.return", "sdy.return"])
_LONGEST_CHAIN = 3  # a broadcast may take a reshape and a transpose
_LARGEST_FOLD = 256  # elements; shape arithmetic is on scalars and short vectors
_NEVER_FOLDED = frozenset([Op.WHILE, Op.CUSTOM_CALL, Op.REPLICA_ID, Op.PARTITION_ID])


class Program:
    """One conversion of a tree. Where sizes are symbolic, a function is converted once for each way it is called."""

    def __init__(self, tree: Tree, handlers: Mapping[str, Handler], *, specializing: bool) -> None:
        self.tree = tree
        self.handlers = handlers
        self.specializing = specializing
        self.locations = Locations(tree.locations)
        self.shards = Shards(tree)
        self.active: list[Region] = []
        self.chains: dict[tuple[int, ...], list[Node]] = {}
        self._functions: dict[tuple[Any, ...], Computation] = {}
        self._folded: dict[Node, Any] = {}
        self._converted = 0  # operations

    def span(self, op: Operation) -> Span:
        return Span(self.tree.source, op.start, op.start + len(op.name))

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
        key = (name, tuple(types), tuple(x and x.attrs_key for x in known))
        if key not in self._functions:
            body, function = self.body_of(name, span), self.tree.functions[name]
            scope = Scope(self, self.span(function))
            parameters = scope.parameters(body, types)
            results = scope.run(body, [x or parameter for x, parameter in zip(known, parameters)])
            check_results(function, results, scope.span)
            self._functions[key] = scope.finish(name, parameters, build.tuple_unless_one(results))
        return self._functions[key]

    def size_constant(self, x: Node) -> Node | None:
        """`x` as a new constant, if it may be a size that was symbolic."""
        if not self.specializing or not isinstance(x.type, Shape) or not x.dtype.is_integer:
            return None
        return None if (value := self.fold(x)) is None else build.constant(value)

    def fold(self, root: Node) -> NDArray[Any] | None:
        """The value of a small node that depends only on constants."""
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
    inner = [x for callee in node.callees for each in Module("", callee).computations() for x in each.nodes]
    return all(_is_small_and_pure(x) and (x.op in (Op.CALL, Op.CONDITIONAL) or not x.op.callee_attrs) for x in inner)


def _is_small_and_pure(node: Node) -> bool:
    if node.op in _NEVER_FOLDED or node.has_effects or "channel_id" in node.attrs or "window" in node.attrs:
        return False
    return all(math.prod(filter(None, x.dims)) <= _LARGEST_FOLD and not x.dynamic for x in node.type.leaves())


def check_results(function: Operation, results: Sequence[Node], span: Span) -> None:
    signature = function.attrs.get("function_type")
    if not isinstance(signature, tuple) or not isinstance(signature[1], list):
        raise ParseError("a function needs a function_type", span)
    declared, returned = TupleShape(tuple(signature[1])), TupleShape(tuple(x.type for x in results))
    if declared != returned and not declared.admits(returned):
        last = function.regions[0].operations[-1]
        where = Span(span.source, last.start, last.start + len(last.name))
        raise ShapeError(f"the function must return {declared}, not {returned}", where)


class Scope:
    """A computation being built: the values that have names, and the instructions that may have effects."""

    def __init__(self, program: Program, span: Span) -> None:
        self.program = program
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
        declared, given = TupleShape(tuple([each.type for each in region.arguments])), TupleShape(tuple(types))
        if declared != given and not declared.admits(given):
            raise ShapeError(f"arguments of {declared} are given {given}", self.span)
        if self.program.tree.has_unknown_sizes:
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
        self.program.enter(region, self.span)
        self.values.update(zip([argument.name for argument in region.arguments], arguments))
        for op in region.operations[:-1]:
            self._convert(op)
        self.program.active.pop()
        return self.look_up(region.operations[-1].operands, region.operations[-1])

    def inline(self, region: Region, arguments: Sequence[Node]) -> list[Node]:
        """Run a nested region as part of this computation. Its names end with it."""
        inner = Scope(self.program, self.span)
        inner.keep = self.keep
        inner.values = {name: self.values[name] for name in region.captured if name in self.values}
        return inner.run(region, arguments)

    def look_up(self, names: Sequence[str], op: Operation) -> list[Node]:
        values = self.values
        try:
            return [values[name] for name in names]
        except KeyError as error:
            source = self.program.tree.source
            use = re.compile(re.escape(error.args[0]) + r"(?![\w.$-])").search(source.text, op.start)
            span = Span(source, *use.span()) if use else self.program.span(op)
            raise ParseError(f"{error.args[0]} is not defined", span) from None

    def _convert(self, op: Operation) -> None:
        program, names, operands = self.program, op.results, self.look_up(op.operands, op)
        origin = Origin(names[0][1:] if names else "", program.span(op), *program.locations[op.location])
        # Ops that are written alike share their `attrs`, and on operands of the same types they convert alike.
        key = id(op.attrs), *[id(x.type) for x in operands]
        if chain := program.chains.get(key):
            results: Sequence[Node] = operands
            for like in chain:
                results = (Node(like.op, tuple(results), like.attrs, like.type, origin),)
        else:
            results = self._results_of(Site(self, op, operands, origin))
            if len(results) == 1 and not op.regions and (chain := _chain(tuple(operands), results[0])):
                program.chains[key] = chain
        for name, node in zip(names, results):
            if name in self.values:
                raise ParseError(f"{name} is defined twice", origin.span)
            self.values[name] = node

    def _results_of(self, site: Site) -> Sequence[Node]:
        op, span = site.op, site.origin.span
        handler = self.program.handlers.get(op.name)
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
            if self.program.tree.has_unknown_sizes:
                _check_settled(node.type, span)
            node.origin = node.origin or site.origin
        return results


def _chain(operands: tuple[Node, ...], result: Node) -> list[Node] | None:
    """The few plain instructions, each the only operand of the next, that lead from `operands` to `result`."""
    chain = [result]
    while not (chain[0].op.callee_attrs or chain[0].op.row.effect):
        if chain[0].operands == operands:
            return chain
        if len(chain[0].operands) != 1 or len(chain) == _LONGEST_CHAIN:
            break
        chain.insert(0, chain[0].operands[0])
    return None


def _check_types(role: str, written: Sequence[AnyShape], nodes: Sequence[Node]) -> None:
    types = [x.type for x in nodes]
    if types != written and not (declared := TupleShape(tuple(written))).admits(found := TupleShape(tuple(types))):
        raise ShapeError(f"the {role} are {found}, not {declared}", attr="shape" if role == "results" else None)


def _check_settled(shape: AnyShape, span: Span | None) -> None:
    if any(UNKNOWN in check_size(leaf, span).dims for leaf in shape.leaves()):
        raise UnsupportedError(f"{shape} is an unbounded dynamic shape that the arguments do not settle", span)
