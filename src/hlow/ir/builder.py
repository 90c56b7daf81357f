"""The public way to write a program in Python. In XLA: XlaBuilder."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlow.errors import ArgumentError, ShapeError
from hlow.ir import attributes, build, dtypes
from hlow.ir.attributes import Kind
from hlow.ir.dtypes import DType
from hlow.ir.graph import Computation, Node, Origin, infer_shape, make
from hlow.ir.limits import MAX_NESTING, checked_shape, too_deep
from hlow.ir.module import Module
from hlow.ir.ops import Op
from hlow.ir.shapes import AnyShape, Shape, TupleShape, leaf_names, other_axes
from hlow.ir.verifier import verify

_OPS = {op.name.lower(): op for op in Op if not op.row.own}
_OPS |= {f"{name}_": _OPS[name] for name in ("and", "or", "not", "while")}


class Builder:
    """Builds a module, checking each instruction as it is added.

        b = hlow.Builder("softmax")
        x = b.parameter("f32", (4, 8), name="x")
        e = b.exponential(x)
        total = b.reduce(e, 0, dimensions=[1], to_apply=b.add)
        module = b.build(e / b.broadcast(total, dims=(4, 8), dimensions=[0]))

    Every HLO op is a method: its name with `_` for `-` (and after a Python keyword: `while_`, `and_`), its operands
    by position, and its attributes by HLO's names. Values also take `+ - * / & | ^ ~ < <= > >=`, `.eq` and `.ne`.

    - An operand may be a NumPy array or a number. A number takes the first value's type, and in an elementwise op
      its sizes too; as a start index it is an s32.
    - An op whose operands do not settle its result takes `dims=` (broadcast, reshape, iota) or `dtype=` (convert,
      dot), or a whole `shape=`.
    - A computation is a Python function of values; hlow calls it once, with a value for each of its parameters.
    - An entry of `slice`, `padding` or `window` is a tuple: (start, limit, stride), (low, high, interior), or
      (size, stride, low, high, base dilation, window dilation). `dim_labels` is as in HLO: "b01f_01io->b01f".
    """

    def __init__(self, name: str = "main") -> None:
        self._name = name
        self._parameters: list[Node] = []
        self._named: dict[str, Node] = {}
        self._effects: list[Node] = []  # of the computation being built
        self._depth = 1  # of that computation

    def parameter(self, dtype: Any, dims: Sequence[int] = (), *, name: str = "") -> Node:
        """The next argument. `dtype` is HLO's name for a type, such as "f32", or a NumPy dtype."""
        if name in self._named:
            raise ArgumentError(f"there is already a parameter named {name}")
        parameter = build.parameter(len(self._parameters), self.shape(dtype, dims), Origin(name))
        self._parameters.append(parameter)
        if name:
            self._named[name] = parameter
        return parameter

    def constant(self, value: Any, dtype: Any = None) -> Node:
        """A copy of `value`, of NumPy's type for it unless `dtype` is given."""
        try:
            array = np.array(value, None if dtype is None else _dtype(dtype).numpy)
        except (ValueError, TypeError, OverflowError) as error:
            raise ArgumentError(f"cannot make a constant of {value!r:.80}: {error}") from None
        return build.constant(array, DType.of(array.dtype))

    @staticmethod
    def shape(dtype: Any, dims: Sequence[int] = ()) -> Shape:
        """An array's type, for `shape=`. A tuple of these is a tuple's."""
        if not _is_integers(dims) or min(dims, default=0) < 0:
            raise ArgumentError(f"sizes must be a sequence of whole numbers, not {dims!r}")
        return checked_shape(_dtype(dtype), [int(size) for size in dims])

    def build(self, *results: Node, **named: Node) -> Module:
        """The module that returns these values. Those given by keyword keep their names."""
        values = [self._value(x) for x in (*results, *named.values())]
        entry = Computation(self._name, self._parameters, build.tuple_unless_one(values), self._effects)
        input_names = leaf_names([x.origin and x.origin.name for x in self._parameters], entry.parameter_shapes)
        output_names = leaf_names([""] * len(results) + list(named), [x.type for x in values])
        module = Module(self._name, entry, input_names, output_names)
        verify(module)
        return module

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_OPS]

    def __getattr__(self, name: str) -> Callable[..., Node]:
        if name not in _OPS:
            raise AttributeError(f"HLO has no op named {name}")
        return lambda *operands, **attrs: self._add(_OPS[name], operands, **attrs)

    def _add(
        self, op: Op, given: Sequence[Any], *, shape: Any = None, dims: Any = None, dtype: Any = None, **attrs: Any
    ) -> Node:
        operands = self._operands(op, given)
        for name in attrs.keys() & op.row.attrs.keys() - set(op.callee_attrs):
            attrs[name] = _attribute(op, name, attrs[name])
        for name in op.callee_attrs:
            if name in attrs:
                attrs[name] = self._computations(op, operands, attrs, name)
        if shape is None and op.row.declared:
            shape = _declared(op, operands, attrs, dims, dtype)
        node = make(op, *operands, shape=None if shape is None else _tupled(shape), **attrs)
        if node.has_effects:
            self._effects.append(node)
        return node

    def _value(self, x: Any, dtype: DType | None = None, depth: int = 1) -> Node:
        if isinstance(x, tuple | list) and any(isinstance(each, Node | tuple) for each in x):
            if depth > MAX_NESTING:
                raise too_deep(None)
            parts = {key: self._value(each, depth=depth + 1) for key, each in {id(each): each for each in x}.items()}
            return make(Op.TUPLE, *[parts[id(each)] for each in x])
        if isinstance(x, Node):
            return x
        if dtype is None or isinstance(x, np.ndarray | np.generic):
            return self.constant(x)
        return build.constant(dtype.array_of(x))

    def _operands(self, op: Op, given: Sequence[Any]) -> list[Node]:
        data = given[1:] if op is Op.SELECT else given
        arrays = [x for x in data if isinstance(x, Node) and isinstance(x.type, Shape)]
        dtype = arrays[0].dtype if arrays and not op.row.tuples else None
        if op in (Op.DYNAMIC_SLICE, Op.DYNAMIC_UPDATE_SLICE):  # a number there is a start index
            dtype = DType.S32
        values = [self._value(x, dtype) for x in given]
        if op.elementwise and values and all(isinstance(x.type, Shape) for x in values):
            largest = max(values, key=lambda x: x.shape.rank)
            return [largest.filled(x) for x in values]
        return values

    def _computations(self, op: Op, operands: list[Node], attrs: dict[str, Any], name: str) -> Any:
        types, given = _parameter_types(op, [x.type for x in operands], attrs), attrs[name]
        if op.row.attrs[name].kind is Kind.COMPUTATION:
            return self._traced(name, given, types)
        if not isinstance(given, list | tuple):
            raise ArgumentError(f"{name} must be a list of functions or modules, not {given!r:.80}")
        if op is not Op.CONDITIONAL:
            return tuple(self._traced(name, body, types) for body in given)
        if len(given) != len(types) - 1:
            raise ShapeError(f"{op}: expected the choice, then one operand for each of {len(given)} branches")
        return tuple(self._traced(name, body, [shape]) for body, shape in zip(given, types[1:]))

    def _traced(self, name: str, body: Any, types: Sequence[AnyShape]) -> Computation:
        if isinstance(body, Module):
            return body.entry
        if not callable(body):
            raise ArgumentError(f"{name} must be a function or a module, not {body!r:.80}")
        if self._depth >= MAX_NESTING:
            raise too_deep(None)
        outer, self._effects, self._depth = self._effects, [], self._depth + 1
        try:
            parameters = [build.parameter(i, shape) for i, shape in enumerate(types)]
            computation = Computation(name, parameters, self._value(body(*parameters)), self._effects)
        finally:
            self._effects, self._depth = outer, self._depth - 1
        if sum(node.op is Op.PARAMETER for node in computation.nodes) > len(parameters):
            raise ShapeError(f"{name} uses a value from outside; pass that value as an operand")
        return computation


def _parameter_types(op: Op, types: list[AnyShape], attrs: dict[str, Any]) -> Sequence[AnyShape]:
    if op.row.tuples:
        return types
    scalars = [Shape(leaf.dtype) for shape in types for leaf in shape.leaves()]
    match op:
        case Op.MAP:
            return scalars
        case Op.SORT:
            return [scalar for scalar in scalars for _ in range(2)]
        case Op.REDUCE | Op.REDUCE_WINDOW | Op.SCATTER:
            return scalars[: len(scalars) // 2] * 2
        case Op.SCAN:
            inputs = [leaf for shape in types[: len(types) - attrs.get("num_carries", 0)] for leaf in shape.leaves()]
            slices = [x.with_dims(x.dims[d] for d in other_axes(x.rank, attrs.get("dimensions", ()))) for x in inputs]
            return [*slices, *types[len(inputs) :]]
    return scalars[:1] * 2


def _declared(op: Op, operands: list[Node], attrs: dict[str, Any], dims: Any, dtype: Any) -> AnyShape | None:
    first = operands[0].type if operands else None
    if dtype is None and not isinstance(first, Shape):
        return None
    dtype = operands[0].dtype if dtype is None else _dtype(dtype)
    if dims is not None:
        return Builder.shape(dtype, dims)
    return infer_shape(op, operands, dtype, attrs)


def _dtype(dtype: Any) -> DType:
    if isinstance(dtype, DType):
        return dtype
    try:
        return dtypes.BY_TEXT[dtype] if isinstance(dtype, str) and dtype in dtypes.BY_TEXT else DType.of(dtype)
    except TypeError:
        raise ArgumentError(f"{dtype!r} is not an element type") from None


def _tupled(shape: Any) -> AnyShape:
    if isinstance(shape, tuple | list):
        return TupleShape(tuple(map(_tupled, shape)))
    if not isinstance(shape, Shape | TupleShape):
        raise ArgumentError(f"shape must come from Builder.shape, not be {shape!r:.80}; for sizes, use dims=")
    return shape


def _is_integers(values: Any) -> bool:
    return isinstance(values, tuple | list | range) and all(isinstance(n, int | np.integer) for n in values)


def _attribute(op: Op, name: str, value: Any) -> Any:
    """The value in the form that the IR holds."""
    kind = op.row.attrs[name].kind
    try:
        if kind not in attributes.PYTHON_TYPES:
            return _CONVERSIONS[kind](value)
        plain = value.item() if isinstance(value, np.generic) else value
        return _instance(plain, attributes.PYTHON_TYPES[kind])
    except (TypeError, ValueError):
        raise ArgumentError(f"{op}: {name} cannot be {value!r:.80}") from None


def _instance(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError
    return value


def _each(convert: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    return lambda values: tuple(map(convert, _instance(values, tuple | list | range)))


def _conv_axes(labels: Any) -> attributes.ConvAxes:
    first, kernel, last = _instance(labels, str).replace("->", "_").split("_")
    return _instance(attributes.ConvAxes.from_labels(first, kernel, last), attributes.ConvAxes)  # type: ignore[no-any-return]


def _alias(fields: Any) -> attributes.Alias:
    output, operand, path = fields
    return attributes.Alias(_integers(output), operator.index(operand), _integers(path))


# Each raises a TypeError or a ValueError for a value of the wrong form.
_integers = _each(operator.index)
_CONVERSIONS: dict[Kind, Callable[[Any], Any]] = {
    Kind.INTS: _integers,
    Kind.GROUPS: _each(_integers),
    Kind.WORDS: _each(lambda word: _instance(word, str)),
    Kind.SHAPES: _each(_tupled),
    Kind.SLICE: _each(lambda row: attributes.Range(*_integers(row))),
    Kind.PADDING: _each(lambda row: attributes.Padding(*_integers(row))),
    Kind.WINDOW: _each(lambda row: attributes.WindowAxis(*_integers(row))),
    Kind.ALIASING: _each(_alias),
    Kind.DIM_LABELS: _conv_axes,
}
