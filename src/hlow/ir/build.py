"""Short ways to make nodes, for decompositions and passes. Each skips an op that would change nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from hlow.ir.attributes import Padding, Range
from hlow.ir.dtypes import S32, DType
from hlow.ir.graph import Computation, Node, Origin, make
from hlow.ir.ops import Op
from hlow.ir.shapes import AnyShape, Shape, TupleShape


def parameter(number: int, shape: AnyShape, origin: Origin | None = None) -> Node:
    return Node(Op.PARAMETER, (), {"number": number}, shape, origin)


def parameters_like(operands: Iterable[Node]) -> list[Node]:
    return [parameter(i, x.type) for i, x in enumerate(operands)]


def constant(value: Any, dtype: DType | None = None) -> Node:
    with np.errstate(over="ignore"):
        array = np.asarray(value, dtype and dtype.numpy, order="C")
    return Node(Op.CONSTANT, (), {"value": array}, Shape(DType.of(array.dtype), array.shape))


def full(shape: Shape, value: Any) -> Node:
    return broadcast(constant(value, shape.dtype), shape.dims)


def iota(dims: Sequence[int], axis: int, dtype: DType = S32) -> Node:
    return make(Op.IOTA, shape=Shape(dtype, dims), iota_dimension=axis)


def convert(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else make(Op.CONVERT, x, shape=x.shape.with_dtype(dtype))


def reinterpret(x: Node, dtype: DType) -> Node:
    """The same bits as another type of the same width."""
    return x if x.dtype is dtype else make(Op.BITCAST_CONVERT, x, shape=x.shape.with_dtype(dtype))


def select(which: Node, x: Any, y: Any) -> Node:
    """One of `x` and `y` may be a number, and any of the three a scalar."""
    arms = [arm for arm in (x, y) if isinstance(arm, Node)]
    dims = max((node.dims for node in (which, *arms)), key=len)
    like = broadcast(arms[0], dims) if not arms[0].dims else arms[0]
    return make(Op.SELECT, like.filled(which), like.filled(x), like.filled(y))


def broadcast(x: Node, dims: Sequence[int], axes: Iterable[int] = ()) -> Node:
    """Axis i of `x` becomes axis `axes[i]` of the result."""
    axes = tuple(axes)
    if axes == tuple(range(len(dims))):
        return x
    return make(Op.BROADCAST, x, shape=x.shape.with_dims(dims), dimensions=axes)


def reshape(x: Node, dims: Sequence[int]) -> Node:
    return x if x.dims == tuple(dims) else make(Op.RESHAPE, x, shape=x.shape.with_dims(dims))


def transpose(x: Node, permutation: Iterable[int]) -> Node:
    permutation = tuple(permutation)
    return x if permutation == tuple(range(len(x.dims))) else make(Op.TRANSPOSE, x, dimensions=permutation)


def slice_along(x: Node, axis: int, start: int, limit: int, stride: int = 1) -> Node:
    if (start, limit, stride) == (0, x.dims[axis], 1):
        return x
    ranges = [Range(0, n) for n in x.dims]
    ranges[axis] = Range(start, limit, stride)
    return make(Op.SLICE, x, slice=tuple(ranges))


def scalars(vector: Node) -> list[Node]:
    return [reshape(slice_along(vector, 0, i, i + 1), ()) for i in range(vector.dims[0])]


def pad(x: Node, value: Any, padding: Iterable[Sequence[int]]) -> Node:
    amounts = tuple(Padding(*each) for each in padding)
    if not any(map(any, amounts)):
        return x
    return make(Op.PAD, x, value if isinstance(value, Node) else constant(value, x.dtype), padding=amounts)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    return parts[0] if len(parts) == 1 else make(Op.CONCATENATE, *parts, dimensions=(axis,))


def stack(parts: Sequence[Node], axis: int) -> Node:
    dims = parts[0].dims
    return concatenate([reshape(x, (*dims[:axis], 1, *dims[axis:])) for x in parts], axis)


def tuple_of(values: Iterable[Node]) -> Node:
    operands = tuple(values)
    return Node(Op.TUPLE, operands, {}, TupleShape(tuple([x.type for x in operands])))


def element(x: Node, index: int) -> Node:
    if x.op is Op.TUPLE:
        return x.operands[index]
    assert isinstance(x.type, TupleShape), x
    return Node(Op.GET_TUPLE_ELEMENT, (x,), {"index": index}, x.type.elements[index], x.origin)


def elements(x: Node) -> list[Node]:
    """The elements of a tuple, or an array alone: the results of a variadic op."""
    return [element(x, i) for i in range(len(x.type.elements))] if isinstance(x.type, TupleShape) else [x]


def tuple_unless_one(values: Sequence[Node]) -> Node:
    return values[0] if len(values) == 1 else tuple_of(values)


def trace(name: str, shapes: Iterable[AnyShape], body: Callable[..., Node | Sequence[Node]]) -> Computation:
    """The computation that `body` builds from its parameters. A sequence of results becomes a tuple."""
    parameters = [parameter(i, shape) for i, shape in enumerate(shapes)]
    result = body(*parameters)
    return Computation(name, parameters, result if isinstance(result, Node) else tuple_of(result))


@cache
def combiner(op: Op, dtype: DType) -> Computation:
    """The reducer that applies one binary op."""
    return trace(op.text, [Shape(dtype)] * 2, lambda x, y: make(op, x, y))


def identity_of(op: Op, dtype: DType) -> Any:
    """The scalar that `op` leaves every value unchanged by, or None if `op` is not a known monoid."""
    if dtype.is_complex or (dtype.is_float and dtype.bits < 16):
        return None  # several 8-bit floats have no infinity, and one has no zero
    lowest, highest = (-np.inf, np.inf) if dtype.is_float else (dtype.min, dtype.max)
    all_ones = -1 if dtype.is_signed else highest
    zero = -0.0 if dtype.is_float else 0
    table = {Op.ADD: zero, Op.MULTIPLY: 1, Op.MAXIMUM: lowest, Op.MINIMUM: highest, Op.AND: all_ones}
    return (table | {Op.OR: 0, Op.XOR: 0}).get(op)


def reduce(op: Op, x: Node, axes: Iterable[int]) -> Node:
    initial = constant(0 if op is Op.ADD else identity_of(op, x.dtype), x.dtype)
    return make(Op.REDUCE, x, initial, dimensions=tuple(axes), to_apply=combiner(op, x.dtype))


def loop(
    state: Sequence[Node],
    condition: Callable[..., Node],
    body: Callable[..., Sequence[Node]],
    invariants: Sequence[Node] = (),
) -> list[Node]:
    """A flat while loop. Both functions take the state and then the invariants; the body returns the new state."""
    operands = [*state, *invariants]
    shapes = [x.type for x in operands]
    return elements(
        make(Op.LOOP, *operands, condition=trace("condition", shapes, condition), body=trace("body", shapes, body))
    )


def inline(computation: Computation, arguments: Sequence[Node]) -> Node:
    """The root of a computation with no side effects, rebuilt on `arguments`."""
    return substitute(computation, dict(zip(computation.parameters, arguments, strict=True)))[computation.root]


def inline_elementwise(function: Computation, arrays: Sequence[Node]) -> list[Node] | None:
    """The results of a function of scalars for each element of some arrays, if it is all elementwise ops."""
    if function.effects:
        return None
    dims, whole = arrays[0].dims, dict(zip(function.parameters, arrays))

    def as_array(x: Node) -> Node:
        return whole.get(x) or broadcast(x, dims)

    for node in function.nodes:
        is_result_tuple = node is function.root and node.op is Op.TUPLE
        if not is_result_tuple and any(x in whole for x in node.operands):
            if not node.op.elementwise or node.dims or any(x.dims for x in node.operands):
                return None
            whole[node] = Node(node.op, tuple(map(as_array, node.operands)), node.attrs, Shape(node.dtype, dims))
    return list(map(as_array, function.results))


def substitute(computation: Computation, replacements: Mapping[Node, Node]) -> dict[Node, Node]:
    """What each node becomes when some are replaced by others of the same type."""
    new = dict(replacements)
    for node in computation.nodes:
        if node not in new:
            copy = node.with_operands_from(new)
            new[node] = node.with_operands(node.operands) if copy is node and node.has_effects else copy
    return new
