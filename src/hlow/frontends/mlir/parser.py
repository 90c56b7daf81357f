"""The MLIR parser: a whole text, and the ops that have a custom assembly format."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from hlow.errors import ParseError, Source
from hlow.frontends.lexer import token
from hlow.frontends.literals import StandIns
from hlow.frontends.mlir.operations import KEY, LOC, LOCATION, OperationParser
from hlow.frontends.mlir.tree import Argument, Dense, Operation, Region, Tree
from hlow.frontends.surroundings import end_of_code

_DEFINITION = token(r"([#!][\w.$-]+)\s*=")
_LOCATION_ALIAS = token(rf"(#\w+) = {LOCATION.pattern}")
_VISIBILITY = token(r"(public|private|nested)\b")
_TRAILER = token(r"\{-#(?s:.*?)#-\}")


def parse_tree(
    source: Source, start: int = 0, stand_ins: StandIns | None = None, resources: Mapping[str, Any] | None = None
) -> Tree:
    parser = _MlirParser(source, start)
    parser.stand_ins = stand_ins or StandIns()
    parser.resources |= resources or {}
    return parser.tree()


class _MlirParser(OperationParser):
    def tree(self) -> Tree:
        tree, start = Tree(self.source), self.pos
        self._item(tree)
        end = self.pos if self.finished else end_of_code(self.text, start)
        while self.pos < end:
            self._item(tree)
        tree.has_unknown_sizes = self.has_unknown_sizes
        return tree

    def _item(self, tree: Tree) -> None:
        if self.at("#") and (alias := self.match(_LOCATION_ALIAS)):
            tree.locations[alias[1]] = alias[2]
        elif self.at(("#", "!")) and (definition := self.match(_DEFINITION)):
            if LOC.match(self.text, self.pos):
                tree.locations[definition[1]] = self.location()
            else:
                self._define(definition[1])
        elif not self.finished and not (self.at("{-#") and self.match(_TRAILER)):
            self._collect(self.operation(), tree)

    def _define(self, name: str) -> None:
        # Attributes made of one another could grow past every limit, so a definition sees only the types.
        self.stop_sharing()
        attributes, self.aliases = self.aliases, {}
        if name.startswith("!"):
            self.type_aliases[name] = self.type()
        else:
            attributes[name] = self.attribute()
        self.aliases = attributes

    def _collect(self, op: Operation, tree: Tree) -> None:
        name = str(op.attrs.get("sym_name", ""))
        if op.name in ("module", "builtin.module"):
            tree.name = tree.name or name
            tree.attrs |= {key: value for key, value in op.attrs.items() if key not in tree.attrs}
            for inner in [inner for region in op.regions for inner in region.operations]:
                self._collect(inner, tree)
        elif op.name in ("func.func", "func"):
            if tree.functions.setdefault(name, op) is not op:
                raise ParseError(f"@{name} is defined twice", self.span(op.start))
        elif op.name == "sdy.mesh":
            tree.meshes[name] = str(op.attrs.get("mesh"))
        else:
            raise ParseError(f"expected a module or a func.func, not {op.name}", self.span(op.start))

    def _return(self, op: Operation) -> None:
        if not LOC.match(self.text, self.pos):
            self.usual_form(op)

    def _constant(self, op: Operation) -> None:
        """Also the checks against a constant."""
        if self.at("("):
            return self.generic_form(op)
        if self.at("%"):
            op.operands.append(self.value())
        self.accept(",")
        self.more_attrs(op)
        start = self.pos
        value = op.attrs["value"] = self.attribute()
        if not isinstance(value, Dense):
            self.pos = start
            raise self.expected("a constant, such as dense<1.0> : tensor<f32>")
        op.types = [value.shape] if op.results else []
        if self.accept(","):
            self.item(op)
        return self.more_attrs(op)

    def _slice(self, op: Operation) -> None:
        def bounds() -> tuple[int, int, int]:
            start = self.integer()
            self.expect(":")
            return start, self.integer(), self.integer() if self.accept(":") else 1

        op.operands = op.operands or [self.value()]
        ranges = self.sequence("[]", bounds)
        for i, name in enumerate(("start_indices", "limit_indices", "strides")):
            op.attrs[name] = [each[i] for each in ranges]
        self.usual_form(op)

    def _module(self, op: Operation) -> None:
        op.attrs["sym_name"] = self.symbol() if self.at("@") else ""
        self.more_attrs(op, "attributes")
        op.regions = [self.region()]

    def _function(self, op: Operation) -> None:
        visibility = self.match(_VISIBILITY)
        attrs = op.attrs
        attrs |= {"sym_name": self.symbol(), "arg_attrs": [], "res_attrs": []}
        attrs["sym_visibility"] = visibility[1] if visibility else "public"
        arguments = self.sequence("()", lambda: self._function_argument(attrs["arg_attrs"]))
        results = []
        if self.accept("->"):
            listed = self.at("(")
            results = self.sequence("()", lambda: self.annotated_type(attrs["res_attrs"])) if listed else [self.type()]
        self.more_attrs(op, "attributes")
        attrs["function_type"] = [argument.type for argument in arguments], results
        op.regions = [self.region(arguments)] if self.at("{") else []

    def _function_argument(self, attrs: list[dict[str, Any]]) -> Argument:
        """A function that is only declared does not name its arguments."""
        return self.argument(attrs) if self.at("%") else Argument("", self.annotated_type(attrs))

    def _while(self, op: Operation) -> None:
        def initial_value() -> str:
            name = self.value()
            self.expect("=")
            op.operands.append(self.value())
            return name

        names = self.sequence("()", initial_value)
        op.types = op.operand_types = self.any_types()[1] if names else []
        self.more_attrs(op, "attributes")
        arguments = [Argument(name, shape) for name, shape in zip(names, op.types)]
        self.expect("cond")
        condition = self.region(arguments)
        self.expect("do")
        op.regions = [condition, self.region(arguments)]

    def _reduce(self, op: Operation) -> None:
        initial: list[str] = []
        while not initial or self.accept(","):
            self.expect("(")
            op.operands.append(self.value())
            self.expect("init")
            self.expect(":")
            initial.append(self.value())
            self.expect(")")
        op.operands += initial
        if self.accept("applies"):
            op.attrs["applies"] = self.word()
        self.expect("across")
        self.usual_form(op)
        if "applies" not in op.attrs:
            op.regions = [self._reducer()]

    def _reducer(self) -> Region:
        self.expect("reducer")
        pairs = []
        while self.at("("):
            pairs.append(self.sequence("()", self.argument))
        return self.region([argument for side in zip(*pairs) for argument in side])

    def _scan(self, op: Operation) -> None:
        op.operands = self.sequence("()", self.value)
        self.expect("inits")
        initial = self.sequence("()", self.value)
        op.operands += initial
        op.attrs["num_carries"] = len(initial)
        while KEY.match(self.text, self.pos):
            self.item(op)
            self.accept(",")
        self.more_attrs(op, "attributes")
        op.regions = [self.region()]
        self.types(op)

    def _mesh(self, op: Operation) -> None:
        op.attrs["sym_name"] = self.symbol()
        self.expect("=")
        op.attrs["mesh"] = self.bracketed()
        self.more_attrs(op)

    def _with_sharded_region(self, op: Operation) -> None:
        """Shardy's manual and named computations."""
        if self.at("<"):
            self.bracketed()
        op.operands = self.sequence("()", self.value)
        while key := self.match(KEY):
            op.attrs[key[1]] = self.bracketed()
        op.regions = [self.region(self.sequence("()", self.argument))]
        self.usual_form(op)

    special_forms: ClassVar[Mapping[str, Callable[[Any, Operation], None]]] = {
        **dict.fromkeys(["module", "builtin.module"], _module),
        **dict.fromkeys(["func.func", "func"], _function),
        **dict.fromkeys(["return", "func.return", "stablehlo.return", "mhlo.return"], _return),
        **dict.fromkeys(["stablehlo.constant", "mhlo.constant", "chlo.constant", "sdy.constant"], _constant),
        **dict.fromkeys(["arith.constant", "check.expect_eq_const", "check.expect_almost_eq_const"], _constant),
        **dict.fromkeys(["stablehlo.slice", "mhlo.slice"], _slice),
        **dict.fromkeys(["stablehlo.while", "mhlo.while"], _while),
        **dict.fromkeys(["stablehlo.reduce", "mhlo.reduce"], _reduce),
        **dict.fromkeys(["sdy.manual_computation", "sdy.named_computation"], _with_sharded_region),
        "chlo.scan": _scan,
        "sdy.mesh": _mesh,
    }
