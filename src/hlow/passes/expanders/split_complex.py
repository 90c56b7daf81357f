"""Hold each complex array as two real ones (planar form), so that no later stage needs to know of complex numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from hlow.decompositions import complex_arithmetic, complex_functions
from hlow.decompositions.complex_arithmetic import Pair
from hlow.ir import AnyShape, Computation, Node, Op, Shape, TupleShape, build, make
from hlow.ir.graph import post_order
from hlow.ir.rewrite import map_callees
from hlow.ir.slices import take
from hlow.passes.barriers import barrier

_Array = Node | Pair
_Split = Node | Pair | list[_Array]  # a list for a tuple instruction, or any tuple that holds a complex array

_FUNCTIONS: dict[Op, Callable[..., _Array]] = {
    Op.ABS: abs,
    Op.COMPARE: complex_arithmetic.compare,
    Op.COMPLEX: Pair,
    Op.DIVIDE: complex_arithmetic.divide,
    Op.IMAG: lambda z: z.imag,
    Op.MAXIMUM: complex_arithmetic.maximum,
    Op.MINIMUM: complex_arithmetic.minimum,
    Op.MULTIPLY: Pair.__mul__,
    Op.REAL: lambda z: z.real,
    Op.RSQRT: complex_arithmetic.rsqrt,
    Op.SIGN: complex_arithmetic.sign,
    Op.SQRT: complex_arithmetic.sqrt,
    **complex_functions.FUNCTIONS,
}
# These do the same to each part.
_BY_PARTS = {
    *(Op.ADD, Op.SUBTRACT, Op.NEGATE, Op.SELECT, Op.BROADCAST, Op.RESHAPE, Op.TRANSPOSE, Op.REVERSE, Op.SLICE),
    *(Op.PAD, Op.CONCATENATE, Op.DYNAMIC_SLICE, Op.DYNAMIC_UPDATE_SLICE, Op.GATHER),
}
_WITH_REDUCER = {Op.REDUCE, Op.REDUCE_WINDOW, Op.CUMULATIVE, Op.SCATTER}


def split_complex(entry: Computation) -> Computation:
    """Remove every complex type. Runs after `expand`.

    Before:
        z = c64[8] parameter(0)
        ROOT w = c64[8] negate(z)
    After:
        z = f32[8,2] parameter(0)
        x, y = the two f32[8] columns of z
        ROOT w = f32[8,2] negate(x) and negate(y), side by side

    Where memory is shared with the outside (the entry's parameters and results, host calls and library calls), the
    parts stay interleaved, as above. Everywhere else, loop state included, they are separate arrays.
    """
    return _Splitter().entry(entry)


def _is_complex(shape: AnyShape) -> bool:
    return shape.dtype.is_complex if isinstance(shape, Shape) else any(map(_is_complex, shape.elements))


def _part_shape(shape: Shape) -> Shape:
    return Shape(shape.dtype.real, shape.dims)


def _memory_shape(shape: Shape) -> Shape:
    return Shape(shape.dtype.real, (*shape.dims, 2)) if shape.dtype.is_complex else shape


def _flat(values: Iterable[_Split]) -> list[Node]:
    return [part for value in values for part in ([value] if isinstance(value, Node) else _flat(value))]


def _grouped(parts: Iterator[Node], shapes: Iterable[Shape]) -> list[_Array]:
    """The inverse of `_flat`."""
    return [Pair(next(parts), next(parts)) if shape.dtype.is_complex else next(parts) for shape in shapes]


def _on_part(operands: Sequence[_Array], part: int) -> list[Node]:
    return [x if isinstance(x, Node) else tuple(x)[part] for x in operands]


def _part_of(reducer: Computation, part: int) -> Computation | None:
    """What a split reducer of two complex numbers does to one part, if that owes nothing to the other."""
    own, root = reducer.parameters[part::2], reducer.results[part]
    if reducer.effects or any(x.op is Op.PARAMETER and x not in own for x in post_order([root])):
        return None
    alone = Computation(reducer.name, own, root)
    return build.trace(reducer.name, alone.parameter_shapes, lambda *xs: build.inline(alone, xs))


def _converted(node: Node, x: _Array) -> _Array:
    """A number that is not complex has no imaginary part, and takes no notice of one."""
    real = build.convert(x if isinstance(x, Node) else x.real, node.dtype.real)
    if not node.dtype.is_complex:
        return real
    return Pair(real, real.filled(0) if isinstance(x, Node) else build.convert(x.imag, real.dtype))


def _matmul(node: Node, z: Pair, w: Pair, *sizes: Node) -> Pair:
    def times(x: Node, y: Node) -> Node:
        return Node(node.op, (x, y, *sizes), node.attrs, _part_shape(node.shape), node.origin)

    (a, b), (c, d) = z, w
    return Pair(times(a, c) - times(b, d), times(a, d) + times(b, c))


class _Splitter:
    def __init__(self) -> None:
        self.memory: dict[Pair, Node] = {}  # where a pair already lies interleaved
        self.callees: dict[tuple[int, bool], Computation] = {}

    def unpacked(self, memory: Node, shape: Shape) -> _Array:
        if not shape.dtype.is_complex:
            return memory
        pair = Pair(take(memory, -1, 0), take(memory, -1, 1))
        self.memory[pair] = memory
        return pair

    def packed(self, x: _Array) -> Node:
        return x if isinstance(x, Node) else self.memory.get(x) or build.stack([*x], len(x.real.dims))

    def is_real(self, computation: Computation) -> bool:
        return not any(
            _is_complex(node.type) or (node.op.callee_attrs and map_callees(node, self.callee) is not node)
            for node in computation.nodes
        )

    def entry(self, old: Computation) -> Computation:
        if self.is_real(old):
            return old
        parameters = [build.parameter(i, _memory_shape(x.shape), x.origin) for i, x in enumerate(old.parameters)]
        arguments = [self.unpacked(new, x.shape) for new, x in zip(parameters, old.parameters)]
        return self.rebuilt(old, parameters, arguments, lambda results: list(map(self.packed, results)))

    def callee(self, old: Computation, is_comparator: bool = False) -> Computation:
        """Each complex parameter and result becomes two. A comparator takes both real parts, then both imaginary."""
        key = id(old), is_comparator
        if key not in self.callees:
            self.callees[key] = old if self.is_real(old) else self.split_callee(old, is_comparator)
        return self.callees[key]

    def split_callee(self, old: Computation, is_comparator: bool) -> Computation:
        parameters: list[Node] = []
        arguments: list[_Array] = []
        width = 2 if is_comparator else 1
        for shape in (x.shape for x in old.parameters[::width]):
            numbers = range(len(parameters), len(parameters) + width * (2 if shape.dtype.is_complex else 1))
            new = [build.parameter(number, _part_shape(shape)) for number in numbers]
            parameters += new
            arguments += map(Pair, new[:width], new[width:]) if shape.dtype.is_complex else new
        return self.rebuilt(old, parameters, arguments, _flat)

    def rebuilt(
        self,
        old: Computation,
        parameters: list[Node],
        arguments: list[_Array],
        returned: Callable[[list[_Array]], list[Node]],
    ) -> Computation:
        values: dict[Node, _Split] = dict(zip(old.parameters, arguments))
        for node in old.nodes:
            if node not in values:
                values[node] = self.split(node, [values[x] for x in node.operands])
                _pass_on_origin(node, values[node])
        root = values[old.root]
        results = returned(root if isinstance(root, list) else [root])
        new_root = build.tuple_of(results) if isinstance(root, list) else build.tuple_unless_one(results)
        return Computation(old.name, parameters, new_root, _flat(values[x] for x in old.effects))

    def split(self, node: Node, operands: list[Any]) -> _Split:
        op = node.op
        if op is Op.TUPLE:
            return list(operands)
        if op is Op.OPT_BARRIER:
            return _grouped(iter(build.elements(barrier(_flat(operands)))), node.type.leaves())
        if op is Op.GET_TUPLE_ELEMENT and isinstance(operands[0], list):
            elements: list[_Array] = operands[0]
            return elements[int(node.attrs["index"])]
        if not _is_complex(node.type) and all(isinstance(x, Node) for x in operands):
            return map_callees(node.with_operands(operands), self.callee)
        if op in _FUNCTIONS:
            return _FUNCTIONS[op](*operands, **node.attrs)
        if op in _BY_PARTS:
            shape = _part_shape(node.shape)
            return Pair(*(Node(op, tuple(_on_part(operands, part)), node.attrs, shape) for part in (0, 1)))
        match op:
            case Op.CONSTANT:
                return Pair(build.constant(np.real(node.attrs["value"])), build.constant(np.imag(node.attrs["value"])))
            case Op.IOTA:
                return _converted(node, build.iota(node.dims, node.attrs["iota_dimension"], node.dtype.real))
            case Op.CONVERT:
                return _converted(node, *operands)
            case Op.DOT | Op.RAGGED_DOT | Op.CONVOLUTION:
                return _matmul(node, *operands)
            case Op.HOST_CALL | Op.LIBRARY_CALL:
                return self.in_memory(node, operands)
        return self.variadic(node, operands)

    def in_memory(self, node: Node, operands: list[_Array]) -> _Split:
        shapes = list(node.type.leaves())
        if isinstance(node.type, Shape):
            result: AnyShape = _memory_shape(node.type)
        else:
            result = TupleShape(tuple(map(_memory_shape, shapes)))
        new = Node(node.op, tuple(map(self.packed, operands)), node.attrs, result, node.origin)
        return _result(new, node, map(self.unpacked, build.elements(new), shapes))

    def variadic(self, node: Node, operands: list[_Array]) -> _Split:
        """An op that takes any number of arrays takes the parts as more arrays."""
        assert node.op in _WITH_REDUCER or node.op in (Op.SORT, Op.LOOP, Op.SWITCH), f"{node} was not expanded"
        attrs = map_callees(node, lambda callee: self.callee(callee, node.op is Op.SORT)).attrs
        if node.op in _WITH_REDUCER and isinstance(node.type, Shape):
            separate = [{**attrs, "to_apply": _part_of(attrs["to_apply"], part)} for part in (0, 1)]
            if all(each["to_apply"] for each in separate):
                return Pair(*(make(node.op, *_on_part(operands, part), **separate[part]) for part in (0, 1)))
        new = make(node.op, *_flat(operands), origin=node.origin, **attrs)
        return _result(new, node, _grouped(iter(build.elements(new)), node.type.leaves()))


def _result(new: Node, old: Node, arrays: Iterable[_Array]) -> _Split:
    if not _is_complex(old.type):
        return new
    return list(arrays) if isinstance(old.type, TupleShape) else next(iter(arrays))


def _pass_on_origin(old: Node, value: _Split) -> None:
    for part in _flat([value]):
        part.origin = part.origin or old.origin
