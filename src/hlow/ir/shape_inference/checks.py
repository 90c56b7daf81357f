"""Checks that many rules of shape inference share. Each raises a ShapeError, and reads as `checks.axes(...)`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Protocol

from hlow.errors import ShapeError
from hlow.ir.attributes import Alias, WindowAxis
from hlow.ir.dtypes import S32, DType
from hlow.ir.limits import MAX_ELEMENTS
from hlow.ir.shapes import AnyShape, Shape, TupleShape

_KIND_NAMES = {"p": "pred", "s": "integer", "u": "integer", "f": "floating-point", "c": "complex"}


class Callee(Protocol):
    """What a shape rule needs to know of a computation."""

    name: str

    @property
    def parameter_shapes(self) -> tuple[AnyShape, ...]: ...

    @property
    def result_shape(self) -> AnyShape: ...


def kind(x: Shape, kinds: str) -> None:
    if x.dtype.kind not in kinds:
        wanted = " or ".join(dict.fromkeys(_KIND_NAMES[kind] for kind in kinds))
        raise ShapeError(f"expected {wanted} elements, not {x}")


def same(*shapes: AnyShape) -> None:
    for shape in shapes:
        if shape is not shapes[0] and shape != shapes[0]:
            raise ShapeError(f"operands must have one shape, not {shapes[0]} and {shape}")


def same_dims(*shapes: Shape) -> None:
    for shape in shapes[1:]:
        if shape.dims != shapes[0].dims:
            raise ShapeError(f"operands must have the same sizes, not {shapes[0]} and {shape}")


def scalar_of(x: Shape, scalar: Shape, role: str) -> None:
    if scalar != Shape(x.dtype):
        raise ShapeError(f"{role} must be {Shape(x.dtype)}, not {scalar}")


def axes(x: Shape, axes: Sequence[int], attr: str) -> None:
    if axes and (len(set(axes)) != len(axes) or min(axes) < 0 or max(axes) >= x.rank):
        raise ShapeError(f"{attr} must name distinct axes of {x}, not {list(axes)}", attr=attr)


def only_axis(x: Shape, dimensions: Sequence[int]) -> int:
    if len(dimensions) != 1 or not 0 <= dimensions[0] < x.rank:
        raise ShapeError(f"dimensions must name one axis of {x}, not {list(dimensions)}", attr="dimensions")
    return dimensions[0]


def per_axis(x: Shape, values: Sequence[object], attr: str) -> None:
    if len(values) != x.rank:
        raise ShapeError(f"{attr} needs one entry for each axis of {x}, not {len(values)}", attr=attr)


def amounts(rows: Sequence[Sequence[int]], attr: str) -> None:
    """Index arithmetic on strides and paddings has to fit in 64 bits."""
    if any(abs(amount) > MAX_ELEMENTS for row in rows for amount in row):
        raise ShapeError(f"an amount in {attr} is too large; the limit is 2^48", attr=attr)


def fits_s32(size: int, role: str) -> None:
    if size > S32.max:
        raise ShapeError(f"{role} is an s32, which cannot hold {size}")


def stretched(dims: Sequence[int], paddings: Iterable[Sequence[int]], attr: str) -> None:
    """The array that an op works on, padded and dilated but not yet cropped, is within the limit like any other."""
    sizes = [n + max(low, 0) + max(high, 0) + max(n - 1, 0) * gap for n, (low, high, gap) in zip(dims, paddings)]
    if math.prod(filter(None, sizes)) > MAX_ELEMENTS:
        raise ShapeError(f"with this {attr}, the array is too large; the limit is 2^48 elements", attr=attr)


def window(dims: Sequence[int], window: Sequence[WindowAxis]) -> None:
    amounts(window, "window")
    if any(w.size < 0 or min(w.stride, w.base_dilation, w.window_dilation) < 1 for w in window):
        raise ShapeError("a window's sizes, strides and dilations must be positive", attr="window")
    stretched(dims, [(w.low, w.high, w.base_dilation - 1) for w in window], "window")


def call(callee: Callee, arguments: Sequence[AnyShape], result: AnyShape | None, attr: str) -> None:
    if callee.parameter_shapes != tuple(arguments):
        wanted, found = TupleShape(tuple(arguments)), TupleShape(callee.parameter_shapes)
        raise ShapeError(f"{callee.name} must take {wanted}, not {found}", attr=attr)
    if result is not None and callee.result_shape != result:
        raise ShapeError(f"{callee.name} must return {result}, not {callee.result_shape}", attr=attr)


def aliases(aliases: Sequence[Alias], operands: Sequence[AnyShape], result: AnyShape, attr: str) -> None:
    every_operand = TupleShape(tuple(operands))
    for alias in aliases:
        given = _part(every_operand, (alias.operand, *alias.path), attr)
        returned = _part(result, alias.output, attr)
        if [x.nbytes for x in given.leaves()] != [x.nbytes for x in returned.leaves()]:
            raise ShapeError(f"the result {returned} cannot share memory with the operand {given}", attr=attr)
    if len({alias.output for alias in aliases}) != len(aliases):
        raise ShapeError("a result can share memory with only one operand", attr=attr)


def _part(shape: AnyShape, path: Sequence[int], attr: str) -> AnyShape:
    for index in path:
        if not isinstance(shape, TupleShape) or not 0 <= index < len(shape.elements):
            raise ShapeError(f"{shape} has no element {index} to share memory", attr=attr)
        shape = shape.elements[index]
    return shape


def as_array(shape: AnyShape, role: str = "the result") -> Shape:
    if not isinstance(shape, Shape) or shape.dtype is DType.TOKEN:
        raise ShapeError(f"{role} must be an array, not {shape}")
    return shape
