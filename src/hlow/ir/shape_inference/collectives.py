"""Shape inference for collectives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hlow.errors import ShapeError
from hlow.ir.dtypes import U32
from hlow.ir.shape_inference import checks
from hlow.ir.shape_inference.checks import Callee, as_array, only_axis
from hlow.ir.shapes import AnyShape, Dims, Shape, TupleShape, tuple_unless_one
from hlow.ir.sharding import MAX_DEVICES


def device_number() -> Shape:
    return Shape(U32)


def same_arrays(
    x: Shape, *others: Shape, replica_groups: Sequence[Dims] = (), to_apply: Callee | None = None, **attrs: Any
) -> AnyShape:
    _check_distinct([device for group in replica_groups for device in group], "replica_groups")
    if to_apply is not None:
        for each in (x, *others):
            checks.call(to_apply, [Shape(each.dtype)] * 2, Shape(each.dtype), "to_apply")
    return tuple_unless_one([x, *others])


def all_to_all(x: Shape, *others: Shape, result: AnyShape, dimensions: Dims, **attrs: Any) -> AnyShape:
    """With an axis, the pieces are along it; with none, they are the operands."""
    if dimensions:
        only_axis(x, dimensions)
    same = same_arrays(x, *others, **attrs)
    return result if _parts_of(result) == (x, *others) else same


def permute(x: Shape, *others: Shape, source_target_pairs: Sequence[Dims], channel_id: int) -> AnyShape:
    if any(len(pair) != 2 for pair in source_target_pairs):
        raise ShapeError("expected pairs of a source and a target", attr="source_target_pairs")
    for side in zip(*source_target_pairs):
        _check_distinct(side, "source_target_pairs")
    return tuple_unless_one([x, *others])


def _check_distinct(devices: Sequence[int], attr: str) -> None:
    if len(set(devices)) != len(devices) or not all(0 <= device < MAX_DEVICES for device in devices):
        raise ShapeError(f"{attr} must name each device once at most, by a number from 0 below 2^20", attr=attr)


def all_gather(x: Shape, *others: Shape, result: AnyShape, dimensions: Dims, **attrs: Any) -> AnyShape:
    same_arrays(x, *others, **attrs)
    for part, whole in _paired([x, *others], result):
        _check_part(part, whole, dimensions)
    return result


def reduce_scatter(x: Shape, *others: Shape, result: AnyShape, dimensions: Dims, **attrs: Any) -> AnyShape:
    same_arrays(x, *others, **attrs)
    for whole, part in _paired([x, *others], result):
        _check_part(part, whole, dimensions)
    return result


def _paired(operands: Sequence[Shape], result: AnyShape) -> list[tuple[Shape, Shape]]:
    outputs = _parts_of(result)
    if len(outputs) != len(operands):
        raise ShapeError(f"expected one result for each of {len(operands)} operands, not {result}")
    return list(zip(operands, map(as_array, outputs)))


def _parts_of(result: AnyShape) -> tuple[AnyShape, ...]:
    return result.elements if isinstance(result, TupleShape) else (result,)


def _check_part(part: Shape, whole: Shape, dimensions: Dims) -> None:
    axis = only_axis(part, dimensions)
    before, after = part.dims[:axis], part.dims[axis + 1 :]
    if whole.rank != part.rank or whole != part.with_dims((*before, whole.dims[axis], *after)):
        raise ShapeError(f"{part} and {whole} may differ only along axis {axis}")
    small, large = part.dims[axis], whole.dims[axis]
    if small != large and (min(small, large) == 0 or large % small):
        raise ShapeError(f"along axis {axis}, {whole} must be a whole number of {part}")
