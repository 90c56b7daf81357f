"""Shape inference for ops that combine or order the elements along some axes."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.errors import ShapeError
from hlow.ir.attributes import WindowAxis
from hlow.ir.dtypes import PRED, S32
from hlow.ir.shape_inference import checks
from hlow.ir.shape_inference.checks import Callee, as_array, only_axis
from hlow.ir.shapes import AnyShape, Dims, Shape, TupleShape, other_axes, tuple_unless_one


def _reduced_inputs(operands: Sequence[Shape], to_apply: Callee) -> Sequence[Shape]:
    count = len(operands) // 2
    if count == 0 or len(operands) % 2:
        raise ShapeError("expected some arrays, then an initial value for each")
    inputs, initial = operands[:count], operands[count:]
    checks.same_dims(*inputs)
    for x, value in zip(inputs, initial):
        checks.scalar_of(x, value, "the initial value")
    checks.call(to_apply, [*initial, *initial], tuple_unless_one(initial), "to_apply")
    return inputs


def _window_counts(x: Shape, window: Sequence[WindowAxis]) -> Dims:
    checks.per_axis(x, window, "window")
    checks.window(x.dims, window)
    if any(w.size == 0 for w in window):
        raise ShapeError("a window's sizes must be positive", attr="window")
    return tuple(w.positions(n) for w, n in zip(window, x.dims))


def reduce(*operands: Shape, dimensions: Dims, to_apply: Callee) -> AnyShape:
    inputs = _reduced_inputs(operands, to_apply)
    checks.axes(inputs[0], dimensions, "dimensions")
    kept = [inputs[0].dims[d] for d in other_axes(inputs[0].rank, dimensions)]
    return tuple_unless_one([x.with_dims(kept) for x in inputs])


def reduce_window(*operands: Shape, window: Sequence[WindowAxis], to_apply: Callee) -> AnyShape:
    inputs = _reduced_inputs(operands, to_apply)
    dims = _window_counts(inputs[0], window)
    return tuple_unless_one([x.with_dims(dims) for x in inputs])


def cumulative(*operands: Shape, dimensions: Dims, is_reverse: bool, to_apply: Callee) -> AnyShape:
    inputs = _reduced_inputs(operands, to_apply)
    only_axis(inputs[0], dimensions)
    return tuple_unless_one([x.with_dims(x.dims) for x in inputs])


def select_and_scatter(
    x: Shape, source: Shape, initial: Shape, *, window: Sequence[WindowAxis], select: Callee, scatter: Callee
) -> Shape:
    checks.scalar_of(x, initial, "the initial value")
    wanted = x.with_dims(_window_counts(x, window))
    if source != wanted:
        raise ShapeError(f"the source must be {wanted}, one element for each window, not {source}")
    if any(w.base_dilation != 1 or w.window_dilation != 1 for w in window):
        raise ShapeError("this op's window cannot be dilated", attr="window")
    checks.call(select, [initial] * 2, Shape(PRED), "select")
    checks.call(scatter, [initial] * 2, initial, "scatter")
    return x.with_dims(x.dims)


def scan(
    *operands: Shape, dimensions: Dims, num_carries: int, is_reverse: bool, is_associative: bool, to_apply: Callee
) -> AnyShape:
    if not 0 <= num_carries < len(operands):
        raise ShapeError("expected at least one input before the carries", attr="num_carries")
    split = len(operands) - num_carries
    inputs, carries = operands[:split], operands[split:]
    axis = min(only_axis(x, dimensions) for x in inputs)
    length = inputs[0].dims[axis]
    if any(x.dims[axis] != length for x in inputs):
        raise ShapeError(f"the inputs {list(inputs)} must have one size along axis {axis}")
    slices = [x.with_dims(x.dims[:axis] + x.dims[axis + 1 :]) for x in inputs]
    checks.call(to_apply, [*slices, *carries], None, "to_apply")
    result = to_apply.result_shape
    parts = result.elements if isinstance(result, TupleShape) else [result]
    returned = [as_array(part, f"a result of {to_apply.name}") for part in parts]
    outputs = returned[: len(returned) - num_carries]
    if returned[len(outputs) :] != list(carries) or any(y.rank < axis for y in outputs):
        raise ShapeError(f"{to_apply.name} must return slices of the outputs, then {list(carries)}", attr="to_apply")
    stacked = [y.with_dims((*y.dims[:axis], length, *y.dims[axis:])) for y in outputs]
    return tuple_unless_one([*stacked, *carries])


def sort(x: Shape, *others: Shape, dimensions: Dims, is_stable: bool, to_apply: Callee) -> AnyShape:
    checks.same_dims(x, *others)
    only_axis(x, dimensions)
    checks.call(to_apply, [Shape(each.dtype) for each in (x, *others) for _ in range(2)], Shape(PRED), "to_apply")
    return tuple_unless_one([each.with_dims(x.dims) for each in (x, *others)])


def top_k(x: Shape, *, k: int, largest: bool) -> TupleShape:
    checks.kind(x, "psuf")
    if x.rank == 0 or not 0 <= k <= x.dims[-1]:
        raise ShapeError(f"k must be from 0 to the size of the last axis of {x}, not {k}", attr="k")
    checks.fits_s32(x.dims[-1] - 1, "an index")
    dims = (*x.dims[:-1], k)
    return TupleShape((x.with_dims(dims), Shape(S32, dims)))


def _per_feature(x: Shape, feature_index: int, *statistics: Shape) -> Shape:
    checks.kind(x, "f")
    checks.axes(x, [feature_index], "feature_index")
    wanted = statistics[0].with_dims([x.dims[feature_index]])
    for each in statistics:
        if each != wanted or not each.dtype.is_float:
            raise ShapeError(f"expected one number for each feature of {x}, not {each}")
    return wanted


def batch_norm_inference(x: Shape, *statistics: Shape, epsilon: float, feature_index: int) -> Shape:
    _per_feature(x, feature_index, *statistics)
    return x.with_dims(x.dims)


def batch_norm_training(x: Shape, scale: Shape, offset: Shape, *, epsilon: float, feature_index: int) -> TupleShape:
    features = _per_feature(x, feature_index, scale, offset)
    return TupleShape((x.with_dims(x.dims), features, features))


def batch_norm_grad(
    x: Shape, scale: Shape, mean: Shape, variance: Shape, gradient: Shape, *, epsilon: float, feature_index: int
) -> TupleShape:
    checks.same(x, gradient)
    features = _per_feature(x, feature_index, scale, mean, variance)
    return TupleShape((x.with_dims(x.dims), features, features))
