"""Instructions and computations. In XLA: HloInstruction and HloComputation.

A node never changes once made, and is well-typed by construction: `make` runs its op's shape rule.
A pass builds new nodes and leaves the old graph as it was.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from hlow.errors import ShapeError, Span, counted
from hlow.ir.attributes import REQUIRED
from hlow.ir.cached import cached
from hlow.ir.dtypes import DType
from hlow.ir.ops import Op
from hlow.ir.records import NamedTuple
from hlow.ir.shapes import AnyShape, Shape

_LARGEST_COMPARED_LITERAL = 1 << 16  # bytes; larger constants are equal only to themselves


class Origin(NamedTuple):
    """Where an instruction came from: its name and place in the program, and in the code that made the program."""

    name: str = ""
    span: Span | None = None
    op_name: str = ""
    source_file: str = ""
    source_line: int = 0
    why_not_fused: str = ""  # on a fusion's parameter: why what makes that operand stayed out of the fusion
    why_moved: str = ""  # on a collective that the partitioner made
    tiling: str = ""  # on a loop: the tiles of an ensemble that it goes through, or why it is no ensemble
    is_over_tiles: bool = False  # of a loop that the compiler made, whose trips the program did all at once


class Node:
    """An instruction, and the value that it makes. Arithmetic operators build more nodes."""

    __slots__ = ("attrs", "dims", "dtype", "op", "operands", "origin", "shape", "type")
    __match_args__ = ("op", "operands", "attrs")
    __array_ufunc__ = None  # so that `np.float32(2) * node` comes to `__rmul__`

    def __init__(
        self, op: Op, operands: tuple[Node, ...], attrs: Mapping[str, Any], type: AnyShape, origin: Origin | None = None
    ) -> None:
        self.op = op
        self.operands = operands
        self.attrs = attrs  # every attribute of the op, in the table's order
        self.type = type
        self.origin = origin
        if isinstance(type, Shape):  # a tuple has none of these
            self.shape, self.dtype, self.dims = type, type.dtype, type.dims

    def __repr__(self) -> str:
        return f"<{self.type} {self.op}>"

    @property
    def span(self) -> Span | None:
        return self.origin.span if self.origin else None

    @property
    def callees(self) -> Iterator[Computation]:
        for name in self.op.callee_attrs:
            value = self.attrs[name]
            yield from value if isinstance(value, tuple) else (value,)

    @property
    def has_effects(self) -> bool:
        if not self.op.callee_attrs:
            return self.op.row.effect
        return self.attrs.get("custom_call_has_side_effect", False) or any(c.effects for c in self.callees)

    @property
    def attrs_key(self) -> tuple[Any, ...]:
        """The attributes, hashable: equal for nodes that do the same to their operands."""
        if self.op is Op.CONSTANT:
            value = self.attrs["value"]
            return (value.tobytes() if value.nbytes <= _LARGEST_COMPARED_LITERAL else id(value),)
        return tuple(self.attrs.values())

    def with_operands(self, operands: Iterable[Node]) -> Node:
        """The same instruction on other operands of the same types."""
        return Node(self.op, tuple(operands), self.attrs, self.type, self.origin)

    def with_operands_from(self, new: Mapping[Node, Node]) -> Node:
        """The same instruction on what its operands have become; or itself, if they are as they were."""
        operands: tuple[Node, ...]
        match self.operands:  # every pass does this to every node, and a loop takes several times as long
            case ():
                return self
            case (x,):
                operands, is_same = (new[x],), new[x] is x
            case (x, y):
                operands, is_same = (new[x], new[y]), new[x] is x and new[y] is y
            case _:
                operands = tuple([new[x] for x in self.operands])
                is_same = operands == self.operands
        return self if is_same else Node(self.op, operands, self.attrs, self.type, self.origin)

    def with_attrs(self, **attrs: Any) -> Node:
        """The same instruction with some attributes changed in a way that keeps its type."""
        return Node(self.op, self.operands, {**self.attrs, **attrs}, self.type, self.origin)

    def filled(self, value: Any) -> Node:
        """`value` in this node's shape, if it is a number or a scalar node; else `value` as it is."""
        if not isinstance(value, Node):
            array = self.dtype.array_of(value)
            value = Node(Op.CONSTANT, (), {"value": array}, Shape(self.dtype, array.shape))
        if value.dims or not self.dims:
            return value  # type: ignore[no-any-return]
        return Node(Op.BROADCAST, (value,), {"dimensions": ()}, Shape(value.dtype, self.dims))

    def apply(self, op: Op, *others: Any, **attrs: Any) -> Node:
        """An elementwise op on this node and others, with numbers and scalars broadcast."""
        widest = self if self.dims else next((x for x in others if isinstance(x, Node) and x.dims), self)
        return make(op, widest.filled(self), *map(widest.filled, others), **attrs)

    def _operator(op: Op, *, reflected: bool = False, **attrs: Any) -> Callable[[Node, Any], Node]:  # type: ignore[misc]
        if reflected:
            return lambda self, other: self.filled(other).apply(op, self)
        return lambda self, other: self.apply(op, other, **attrs)

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, reflected=True)
    __sub__, __rsub__ = _operator(Op.SUBTRACT), _operator(Op.SUBTRACT, reflected=True)
    __mul__, __rmul__ = _operator(Op.MULTIPLY), _operator(Op.MULTIPLY, reflected=True)
    __truediv__, __rtruediv__ = _operator(Op.DIVIDE), _operator(Op.DIVIDE, reflected=True)
    __and__, __or__, __xor__ = _operator(Op.AND), _operator(Op.OR), _operator(Op.XOR)
    __lshift__, __rshift__ = _operator(Op.SHIFT_LEFT), _operator(Op.SHIFT_RIGHT_LOGICAL)
    __lt__, __le__ = _operator(Op.COMPARE, direction="LT"), _operator(Op.COMPARE, direction="LE")
    __gt__, __ge__ = _operator(Op.COMPARE, direction="GT"), _operator(Op.COMPARE, direction="GE")
    eq, ne = _operator(Op.COMPARE, direction="EQ"), _operator(Op.COMPARE, direction="NE")
    del _operator

    def __neg__(self) -> Node:
        return make(Op.NEGATE, self)

    def __abs__(self) -> Node:
        return make(Op.ABS, self)

    def __invert__(self) -> Node:
        return make(Op.NOT, self)


def make(op: Op, *operands: Node, shape: AnyShape | None = None, origin: Origin | None = None, **attrs: Any) -> Node:
    """A checked instruction. `shape` is needed where the operands do not settle it, and verified elsewhere."""
    try:
        attrs = _completed(op, attrs) if attrs or op.row.attrs else attrs
        inferred = _inferred(op, operands, attrs, shape)
        if shape is None or shape is inferred or shape == inferred:
            return Node(op, operands, attrs, shape or inferred, origin)  # `shape` may add a layout or bounds
        if shape.admits(inferred):
            return Node(op, operands, attrs, inferred, origin)
        raise ShapeError(f"the result is {inferred}, not {shape}", attr="shape")
    except ShapeError as error:
        raise ShapeError(f"{op}: {error.message}", origin.span if origin else None, attr=error.attr) from None


def infer_shape(op: Op, operands: Sequence[Node], dtype: DType, attrs: Mapping[str, Any]) -> AnyShape | None:
    """For an op that is told its result's shape, that shape, if only the element type is a free choice."""
    if not op.elementwise and op not in (Op.DOT, Op.RAGGED_DOT, Op.CONVOLUTION):
        return None
    try:
        return _inferred(op, operands, _completed(op, attrs), Shape(dtype))
    except ShapeError:
        return Shape(dtype)  # `make` will report the fault


def _completed(op: Op, given: Mapping[str, Any]) -> dict[str, Any]:
    attrs = {}
    for name, attr in op.row.attrs.items():
        value = attrs[name] = given.get(name, attr.default)
        if value is REQUIRED:
            raise ShapeError(f"the attribute {name} is missing")
        if isinstance(value, (list, range)):
            attrs[name] = tuple(value)
        elif attr.choices and value not in attr.choices:
            raise ShapeError(f"{name} must be one of {', '.join(filter(None, attr.choices))}, not {value}", attr=name)
    for name in given:
        if name not in attrs:
            raise ShapeError(f"there is no attribute {name}", attr=name)
    return attrs


def _inferred(op: Op, operands: Sequence[Node], attrs: Mapping[str, Any], shape: AnyShape | None) -> AnyShape:
    row, types = op.row, [x.type for x in operands]
    if row.arity is not None and row.arity != len(types):
        raise ShapeError(f"expected {counted(row.arity, 'operand')}, not {len(types)}")
    if not row.tuples:
        for each in types:
            if not isinstance(each, Shape) or each.dtype is DType.TOKEN:
                raise ShapeError(f"operands must be arrays, not {each}")
    if len(types) < row.least_operands:
        raise ShapeError(f"expected at least {counted(row.least_operands, 'operand')}")
    if row.declared and shape is None:
        raise ShapeError("the result's shape must be given")
    return row.rule(*types, result=shape, **attrs) if row.declared else row.rule(*types, **attrs)


def post_order(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Every node that `roots` need, each after its operands. It stops short of those that are `known`."""
    done: dict[Node, None] = {}
    path: list[tuple[Node, Iterator[Node]]] = []  # each node that waits, and the siblings that come after it
    pending = iter(roots)
    while True:
        for node in pending:
            if node not in done and node not in known:
                path.append((node, pending))
                pending = iter(node.operands)
                break
        else:
            if not path:
                return list(done)
            node, pending = path.pop()
            done[node] = None


def effects_needed_by(nodes: Iterable[Node]) -> list[Node]:
    """Those of the nodes, and of all that they need, that have side effects; in post-order."""
    return [node for node in post_order(nodes) if node.op.may_have_effects and node.has_effects]


class Computation:
    """A function: all that its root and its side effects need. Equal to any other that differs only in names.

    `keep` lists, in program order, instructions to keep if they have side effects. Effects run in that order.
    """

    def __init__(self, name: str, parameters: Sequence[Node], root: Node, keep: Iterable[Node] = ()) -> None:
        self.name = name
        self.parameters = tuple(parameters)
        self.root = root
        self.nodes = post_order([*self.parameters, *effects_needed_by(keep), root])
        self.callers = [node for node in self.nodes if node.op.callee_attrs]
        self.is_simplified = False  # the simplifier sets this on what it leaves, and skips that from then on

    def __repr__(self) -> str:
        return f"<computation {self.name}>"

    @cached
    def effects(self) -> list[Node]:
        return [node for node in self.nodes if node.op.may_have_effects and node.has_effects]

    @cached
    def parameter_shapes(self) -> tuple[AnyShape, ...]:
        return tuple(parameter.type for parameter in self.parameters)

    @property
    def result_shape(self) -> AnyShape:
        return self.root.type

    @property
    def results(self) -> tuple[Node, ...]:
        """The operands of a root that is a tuple instruction; else the root alone."""
        return self.root.operands if self.root.op is Op.TUPLE else (self.root,)

    @cached
    def users(self) -> dict[Node, list[Node]]:
        """For each node, the nodes that take it, once for each time that they do."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in node.operands:
                users[operand].append(node)
        return users

    @cached
    def ops(self) -> frozenset[Op]:
        """Those that occur here or in any callee."""
        return frozenset([node.op for node in self.nodes]).union(*[callee.ops for callee in self._callees()])

    @cached
    def dtypes(self) -> frozenset[DType]:
        """Those of the arrays here and in any callee."""
        own = frozenset([node.dtype for node in self.nodes if isinstance(node.type, Shape)])
        in_tuples = [
            leaf.dtype for node in self.nodes if not isinstance(node.type, Shape) for leaf in node.type.leaves()
        ]
        return own.union(in_tuples, *[callee.dtypes for callee in self._callees()])

    @cached
    def extent(self) -> tuple[int, int]:
        """How deeply calls nest, and how many instructions there would be with all of them inlined."""
        extents = [callee.extent for callee in self._callees()]
        return 1 + max((depth for depth, _ in extents), default=0), len(self.nodes) + sum(n for _, n in extents)

    @cached
    def _structure(self) -> tuple[int, tuple[Any, ...]]:
        place = {node: i for i, node in enumerate(self.nodes)}
        rows = [(n.op, n.type, n.attrs_key, tuple([place[x] for x in n.operands])) for n in self.nodes]
        # Equal shapes may differ in layouts and bounds. Those matter to few ops, but are part of their meaning.
        spelled = [
            repr([n.attrs.get("operand_layout_constraints"), *(x.type for x in (n, *n.operands))])
            for n in self.nodes
            if n.op in (Op.BITCAST, Op.CUSTOM_CALL, Op.DYNAMIC_RESHAPE)
        ]
        bounds = [leaf.dynamic for n in self.parameters for leaf in n.type.leaves()]
        key = (*rows, *spelled, *bounds, place[self.root])
        return hash(key), key

    def __hash__(self) -> int:
        return self._structure[0]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Computation) and self._structure == other._structure)

    def call_graph(self) -> list[Computation]:
        """This computation and all that it calls, each after its own callees."""
        order: list[Computation] = []
        seen = {id(self)}
        stack = [(self, self._callees())]
        while stack:
            for callee in stack[-1][1]:
                if id(callee) not in seen:
                    seen.add(id(callee))
                    stack.append((callee, callee._callees()))
                    break
            else:
                order.append(stack.pop()[0])
        return order

    def _callees(self) -> Iterator[Computation]:
        return (callee for node in self.callers for callee in node.callees)
