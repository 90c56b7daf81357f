"""The entry function as a module: its names, its aliases, and shape refinement for the arguments' sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hlow.errors import ArgumentError, ParseError, ShapeError, UnsupportedError
from hlow.frontends.mlir.locations import Locations
from hlow.frontends.mlir.tree import Tree
from hlow.frontends.stablehlo.call_graph import expansion
from hlow.frontends.stablehlo.importer import Importer
from hlow.frontends.stablehlo.legalisation import HANDLERS
from hlow.frontends.stablehlo.shardy import Attrs, Meshes
from hlow.ir import AnyShape, Computation, Module, Node, Op, Shape, build
from hlow.ir.attributes import Alias
from hlow.ir.dtypes import S32, S64
from hlow.ir.limits import check_expansion
from hlow.ir.shapes import UNKNOWN, leaf_names, tuple_unless_one


def public_functions(tree: Tree) -> list[str]:
    """Those that could be meant as the program: @main alone, if there is one."""
    if "main" in tree.functions:
        return ["main"]
    return [name for name, op in tree.functions.items() if op.attrs.get("sym_visibility", "public") == "public"]


class EntryFunction:
    """`platform` is the value of the argument by which a JAX export for several platforms chooses one."""

    def __init__(self, tree: Tree, name: str, platform: int = 0) -> None:
        self.tree, self.name, self.platform = tree, name, platform
        self.function = function = tree.functions[name]
        self.span = tree.span_of(function)
        signature = function.attrs.get("function_type")
        if len(function.regions) != 1 or not isinstance(signature, tuple) or not isinstance(signature[1], list):
            raise ParseError(f"@{name} needs a type and a body", self.span)
        self.arguments = function.regions[0].arguments
        self.results: list[AnyShape] = signature[1]
        self.argument_attrs = self._dictionaries("arg_attrs", len(self.arguments))
        self.result_attrs = self._dictionaries("res_attrs", len(self.results))
        chooses = [attrs.get("jax.global_constant") == "_platform_index" for attrs in self.argument_attrs[:1]]
        self.hidden = sum(chooses)  # how many leading arguments the caller does not give
        self.types = [argument.type for argument in self.arguments[self.hidden :]]
        self.meshes = Meshes(tree)

    def _dictionaries(self, name: str, count: int) -> list[dict[str, Any]]:
        given = self.function.attrs.get(name)
        if isinstance(given, list) and len(given) == count and all(isinstance(each, dict) for each in given):
            return given
        return [{}] * count

    def module(self) -> Module:
        if not any(UNKNOWN in leaf.dims for shape in self.types for leaf in shape.leaves()):
            return self._module(self._convert(self.types))
        parameters = [build.parameter(i, shape) for i, shape in enumerate(self.types)]
        root = Node(Op.CUSTOM_CALL, tuple(parameters), _SIGNATURE_ONLY, tuple_unless_one(self.results))
        return self._module(Computation(self.name, parameters, root), specialize=self._specialize)

    def _specialize(self, shapes: Sequence[Shape]) -> Module:
        wanted = [leaf for shape in self.types for leaf in shape.leaves()]
        if len(shapes) != len(wanted):
            raise ArgumentError(f"the program takes {len(wanted)} arguments, not {len(shapes)}")
        names = self._input_names()
        for i, (declared, given) in enumerate(zip(wanted, shapes)):
            if not declared.admits(given):
                raise ArgumentError(f"argument {(names and names[i]) or i} must be {declared}, not {given}")
        if not all(isinstance(shape, Shape) for shape in self.types):
            raise UnsupportedError("a program with symbolic sizes cannot take tuples", self.span)
        remaining = iter(shapes)
        return self._module(self._convert([t if t.holds_token else next(remaining) for t in self.types]))

    def _convert(self, types: Sequence[AnyShape]) -> Computation:
        importer = Importer(self.tree, HANDLERS, specializing=self.tree.has_unknown_sizes or self.hidden > 0)
        if importer.specializing:  # each call may then be converted by itself, so the count must come first
            check_expansion(0, expansion(self.tree, self.name), self.span)
        hidden = [self._platform_index()] if self.hidden else []
        known = [*hidden, *[None] * len(types)]
        inner = importer.function(self.name, [*(x.type for x in hidden), *types], known, self.span)
        if not hidden and not self.meshes.has_free_axes:
            return inner
        parameters = [build.parameter(i, x.type, x.origin) for i, x in enumerate(inner.parameters[self.hidden :])]
        arguments = self._constrained(parameters, self.argument_attrs[self.hidden :], is_kept=True)
        call = Node(Op.CALL, (*hidden, *arguments), {"to_apply": inner}, inner.result_shape)
        results = self._constrained([call] if len(self.results) == 1 else build.elements(call), self.result_attrs)
        return Computation("entry", parameters, build.tuple_unless_one(results), [*arguments, call])

    def _platform_index(self) -> Node:
        if self.arguments[0].type not in (Shape(S32), Shape(S64)):
            raise ShapeError(f"the platform's index must be s32[] or s64[], not {self.arguments[0].type}", self.span)
        return build.constant(self.platform, next(self.arguments[0].type.leaves()).dtype)

    def _constrained(self, values: Sequence[Node], attrs: Sequence[Attrs], *, is_kept: bool = False) -> list[Node]:
        if not self.meshes.has_free_axes:
            return list(values)
        return [self.meshes.constrained([x], each, self.span, is_kept=is_kept)[0] for x, each in zip(values, attrs)]

    def _module(self, entry: Computation, **extra: Any) -> Module:
        labels = [attrs.get("jax.result_info") for attrs in self.result_attrs]
        outputs = leaf_names(labels, self.results)
        name = self.tree.name or self.name
        partitioning = self.meshes.partitioning
        return Module(name, entry, self._input_names(), outputs, self._aliases(), partitioning=partitioning, **extra)

    def _input_names(self) -> tuple[str, ...]:
        locations = Locations(self.tree.locations)
        described = list(zip(self.arguments, self.argument_attrs))[self.hidden :]
        labels = [attrs.get("jax.arg_info") or locations[x.location].name for x, attrs in described]
        return leaf_names(labels, self.types)

    def _aliases(self) -> tuple[Alias, ...]:
        """They are only hints, so one that cannot be followed is dropped."""
        aliases: dict[int, Alias] = {}
        for i, attrs in enumerate(self.argument_attrs[self.hidden :]):
            output = attrs.get("tf.aliasing_output")
            if type(output) is int and 0 <= output < len(self.results) and self.results[output] == self.types[i]:
                aliases.setdefault(output, Alias((output,) if len(self.results) > 1 else (), i, ()))
        return tuple(aliases.values())


_SIGNATURE_ONLY = {name: attr.default for name, attr in Op.CUSTOM_CALL.row.attrs.items()}
_SIGNATURE_ONLY["custom_call_target"] = "hlow.unspecialized"
