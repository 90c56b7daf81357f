"""The first pass: call inlining and tuple flattening. In XLA: CallInliner and TupleSimplifier.

It leaves only arrays, flat tuples and flat control flow.

Before:
    state = (f32[8]{0}, (s32[], token[])) tuple(x, rest)
    out = (f32[8]{0}, (s32[], token[])) while(state), condition=more, body=step
After:
    out = (f32[8], s32[]) loop(x, i), condition=more, body=step

Calls and XLA's own fusions are inlined, and layouts become transposes where they matter. Tokens vanish: side effects
run in program order, which is one order that their tokens allow. A barrier that stays takes a flat tuple.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hlow.analysis.dynamic_shapes import is_size_op
from hlow.decompositions import layouts
from hlow.decompositions.custom_calls import decompose
from hlow.errors import UnsupportedError
from hlow.ir import AnyShape, Computation, DType, Node, Op, Origin, Shape, TupleShape, build, make
from hlow.ir.host_calls import declared_operands, request_for
from hlow.ir.rewrite import map_callees
from hlow.ir.shapes import inverse_permutation
from hlow.ir.trees import flatten, unflatten
from hlow.passes.barriers import barrier, drop_idle_barriers

# A value, taken apart: a node for an array, a tuple for a tuple, and None for a token.
Tree = Any

_BECOME_LOOPS = (Op.MAP, Op.SCAN)
# These take arrays and make one, so they stay as they are.
_PLAIN = {op for op in Op if not (op.row.tuples or op.row.effect or op.callee_attrs)}
_PLAIN -= {Op.BITCAST, Op.SELECT, Op.CLAMP}
_OFTEN_REPEATED = (Op.CONSTANT, Op.BROADCAST)
_MOST_IDLE_PARAMETERS = 256  # of a switch, in all its branches, beyond a few for each that is used


def normalise(entry: Computation) -> Computation:
    return _Normaliser().flat(entry, as_tuple=True)


class _Normaliser:
    def __init__(self) -> None:
        self.effects: list[Node] = []  # of the computation being built
        self.constants: dict[tuple[Node | None, int, int], Node] = {}  # likewise
        self.barriers = 0  # so far
        self.caller: Origin | None = None  # of the innermost call being inlined that has a source line
        self.callees: dict[int, tuple[Computation, Computation]] = {}

    def flat(self, old: Computation, *, as_tuple: bool) -> Computation:
        """`old` with a parameter for each array that it takes."""
        own = [(shape, x.origin) for x in old.parameters for shape in x.type.leaves()]
        parameters = [build.parameter(i, _row_major(shape), origin) for i, (shape, origin) in enumerate(own)]
        arguments = unflatten(TupleShape(old.parameter_shapes), parameters)
        return self.traced(old.name, parameters, lambda: self.inline(old, arguments), as_tuple=as_tuple)

    def traced(self, name: str, parameters: Sequence[Node], body: Callable[[], Tree], *, as_tuple: bool) -> Computation:
        outer, self.effects, self.constants = (self.effects, self.constants), [], {}
        barriers = self.barriers
        result = body()
        effects, (self.effects, self.constants) = self.effects, outer
        root = result if isinstance(result, Node) and not as_tuple else build.tuple_of(flatten(result))
        computation = Computation(name, parameters, root, effects)
        return drop_idle_barriers(computation) if self.barriers > barriers else computation

    def callee(self, old: Computation) -> Computation:
        """Remembered by id, since equal computations have different origins."""
        if id(old) not in self.callees:
            self.callees[id(old)] = old, self.flat(old, as_tuple=False)
        return self.callees[id(old)][1]

    def inline(self, computation: Computation, arguments: Sequence[Tree]) -> Tree:
        values: dict[Node, Tree] = dict(zip(computation.parameters, arguments))
        for node in computation.nodes[len(arguments) :]:
            if node.op not in _PLAIN or not isinstance(node.type, Shape) or node.type.layout is not None:
                values[node] = self.convert(node, tuple([values[x] for x in node.operands]))
            elif node.op in _OFTEN_REPEATED:
                values[node] = self.shared(node, values)
            else:
                values[node] = self.copy(node, values)
        return values[computation.root]

    def copy(self, node: Node, values: dict[Node, Tree]) -> Node:
        new = node.with_operands_from(values)
        if new is node or self.caller:  # passes fill in origins, so none gets a node of the module's own
            return Node(new.op, new.operands, new.attrs, new.type, self.origin(node))
        return new

    def shared(self, node: Node, values: dict[Node, Tree]) -> Node:
        """A third of a program from JAX is constants and their broadcasts, written out again at each use."""
        source = values[node.operands[0]] if node.operands else None
        if source and source.op is not Op.CONSTANT:
            return self.copy(node, values)
        key = source, id(node.attrs), id(node.type)  # the parser gives those that are written alike the same objects
        if key not in self.constants:
            self.constants[key] = self.copy(node, values)
        return self.constants[key]

    def origin(self, node: Node) -> Origin | None:
        """An instruction with no source line, as in a function of JAX's or a library's, takes its call's."""
        if self.caller and node.origin and not node.origin.source_file:
            return node.origin._replace(source_file=self.caller.source_file, source_line=self.caller.source_line)
        return node.origin

    def call(self, node: Node, operands: tuple[Tree, ...]) -> Tree:
        outer = self.caller
        if node.origin and node.origin.source_file:
            self.caller = node.origin
        result = self.inline(next(node.callees), operands)
        self.caller = outer
        return result

    def convert(self, node: Node, operands: tuple[Tree, ...]) -> Tree:
        match node.op:
            case Op.TUPLE:
                return operands
            case Op.GET_TUPLE_ELEMENT:
                return operands[0][node.attrs["index"]]
            case Op.COPY | Op.ADD_DEPENDENCY:
                return operands[0]
            case Op.OPT_BARRIER:
                self.barriers += 1
                return self.emit(node, barrier(flatten(operands)))
            case Op.AFTER_ALL:
                return None
            case Op.CALL | Op.FUSION:
                return self.call(node, operands)
            case Op.BITCAST:
                return layouts.bitcast(node, operands[0])
            case Op.SELECT | Op.CLAMP:
                operands = tuple(map(operands[1].filled, operands))
            case Op.WHILE:
                condition = self.flat(node.attrs["condition"], as_tuple=False)
                body = self.flat(node.attrs["body"], as_tuple=True)
                return self.emit(node, make(Op.LOOP, *flatten(operands), condition=condition, body=body))
            case Op.CONDITIONAL:
                which = build.convert(~operands[0], DType.S32) if operands[0].dtype is DType.PRED else operands[0]
                return self.switch(node, which, list(zip(node.callees, operands[1:])))
            case Op.CUSTOM_CALL | Op.INFEED | Op.OUTFEED:
                if not is_size_op(node):
                    return self.external(node, operands)
        shape = _row_major(node.type) if isinstance(node.type, Shape) else _flat_tuple(node.type)
        new = Node(node.op, operands, node.attrs, shape, node.origin)
        if node.op.callee_attrs and node.op not in _BECOME_LOOPS and any(x.effects for x in node.callees):
            raise UnsupportedError(f"the computation that a {node.op} applies cannot have side effects", node.span)
        return self.emit(node, map_callees(new, self.callee))

    def emit(self, old: Node, new: Node) -> Tree:
        new.origin = self.origin(old)
        if new.has_effects:
            self.effects.append(new)
        return unflatten(old.type, build.elements(new))

    def switch(self, node: Node, which: Node, cases: Sequence[tuple[Computation, Tree]]) -> Tree:
        """Every branch takes every array. Many branches with arrays of their own are therefore chosen by halves."""
        used = flatten(tuple(operand for _, operand in cases))
        passed, half = list(dict.fromkeys(used)), len(cases) // 2
        if len(cases) * len(passed) <= 4 * len(used) + _MOST_IDLE_PARAMETERS:
            branches = [self.branch(node, None, [case], passed) for case in cases]
        else:
            rest = which - half
            passed = list(dict.fromkeys([which, rest, *passed]))
            branches = [self.branch(node, which, cases[:half], passed), self.branch(node, rest, cases[half:], passed)]
            which = build.convert(build.reinterpret(which, DType.U32) >= half, DType.S32)
        return self.emit(node, make(Op.SWITCH, which, *passed, branch_computations=branches))

    def branch(
        self, node: Node, which: Node | None, cases: Sequence[tuple[Computation, Tree]], passed: list[Node]
    ) -> Computation:
        """A computation of the `passed` arrays: the only case, or the one that `which` picks."""
        own = {x: build.parameter(i, x.type) for i, x in enumerate(passed)}
        inner = [
            (callee, unflatten(callee.parameters[0].type, map(own.__getitem__, flatten(operand))))
            for callee, operand in cases
        ]
        callee, operand = inner[0]
        body = partial(self.switch, node, own[which], inner) if which else partial(self.inline, callee, [operand])
        return self.traced(callee.name, list(own.values()), body, as_tuple=True)

    def external(self, node: Node, operands: tuple[Tree, ...]) -> Tree:
        if node.op is Op.CUSTOM_CALL:
            parameters = build.parameters_like(node.operands)
            if (ordinary := decompose(node.with_operands(parameters))) is not None:
                expansion = Computation("expansion", parameters, ordinary)
                for each in expansion.nodes:
                    each.origin = each.origin or node.origin
                return self.inline(expansion, operands)
            if any(x.type.holds_token for x in node.operands):  # a token asks for order, even with no effect claimed
                node = node.with_attrs(custom_call_has_side_effect=True)
        return self.host_call(node, flatten(operands))

    def host_call(self, node: Node, arrays: list[Node]) -> Tree:
        """Transposes around it give each array the layout that it names. In XLA: LayoutAssignment."""
        given, made = list(declared_operands(node).leaves()), list(node.type.leaves())
        layouts = tuple(x.layout or () for x in given + made)
        call = make(
            Op.HOST_CALL,
            *(build.transpose(x, shape.major_to_minor) for x, shape in zip(arrays, given)),
            shape=TupleShape(tuple(map(_as_stored, made))),
            request=request_for(node),
            layouts=layouts if any(layouts) else (),
        )
        stored = zip(flatten(self.emit(node, call)), made)
        return unflatten(node.type, (build.transpose(x, inverse_permutation(s.major_to_minor)) for x, s in stored))


def _as_stored(shape: Shape) -> Shape:
    order = shape.major_to_minor
    return Shape(shape.dtype, [shape.dims[d] for d in order], dynamic=tuple(sorted(map(order.index, shape.dynamic))))


def _row_major(shape: Shape) -> Shape:
    return shape if shape.layout is None else shape.with_dtype(shape.dtype)


def _flat_tuple(shape: AnyShape) -> TupleShape:
    return TupleShape(tuple(map(_row_major, shape.leaves())))
