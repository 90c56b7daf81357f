"""Shape inference for dots, convolutions, transforms and solvers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hlow.errors import ShapeError
from hlow.ir.attributes import ConvAxes, WindowAxis
from hlow.ir.dtypes import F32, F64
from hlow.ir.shape_inference import checks
from hlow.ir.shape_inference.checks import as_array
from hlow.ir.shapes import AnyShape, Dims, Shape, other_axes


def dot(
    x: Shape,
    y: Shape,
    *,
    result: AnyShape,
    lhs_batch_dims: Dims,
    lhs_contracting_dims: Dims,
    rhs_batch_dims: Dims,
    rhs_contracting_dims: Dims,
    rhs_group_dims: Dims = (),
    **precision: Any,
) -> Shape:
    checks.axes(x, lhs_batch_dims + lhs_contracting_dims, "lhs_contracting_dims")
    checks.axes(y, rhs_batch_dims + rhs_contracting_dims + rhs_group_dims, "rhs_contracting_dims")
    pairs = {"batch": (lhs_batch_dims, rhs_batch_dims), "contracting": (lhs_contracting_dims, rhs_contracting_dims)}
    for role, (left, right) in pairs.items():
        if [x.dims[d] for d in left] != [y.dims[d] for d in right]:
            message = f"{role} axes {list(left)} of {x} and {list(right)} of {y} must have the same sizes"
            raise ShapeError(message, attr=f"rhs_{role}_dims")
    rows = other_axes(x.rank, lhs_batch_dims, lhs_contracting_dims)
    columns = other_axes(y.rank, rhs_batch_dims, rhs_contracting_dims, rhs_group_dims)
    return Shape(as_array(result).dtype, [x.dims[d] for d in lhs_batch_dims + rows] + [y.dims[d] for d in columns])


def ragged_dot(x: Shape, y: Shape, group_sizes: Shape, *, lhs_ragged_dims: Dims, **attrs: Any) -> Shape:
    checks.kind(group_sizes, "su")
    checks.axes(x, lhs_ragged_dims, "lhs_ragged_dims")
    if len(lhs_ragged_dims) != 1 or group_sizes.rank == 0:
        raise ShapeError("expected one ragged axis, and an array of group sizes", attr="lhs_ragged_dims")
    out, groups = dot(x, y, **attrs), group_sizes.dims[-1]
    (ragged,), batch, summed = lhs_ragged_dims, attrs["lhs_batch_dims"], attrs["lhs_contracting_dims"]
    contracted = ragged in summed
    axes = batch + (summed if contracted else other_axes(x.rank, batch, summed))
    leading = tuple(x.dims[d] for d in axes[: axes.index(ragged)])
    if group_sizes.dims[:-1] not in ((), leading):
        raise ShapeError(f"the group sizes must be {group_sizes.with_dims((*leading, groups))}, not {group_sizes}")
    wanted = [] if contracted or ragged in batch else [groups]
    if [y.dims[d] for d in attrs["rhs_group_dims"]] != wanted:
        raise ShapeError(f"the group axes of {y} must have sizes {wanted}", attr="rhs_group_dims")
    return out.with_dims((groups, *out.dims)) if contracted else out


def convolution(
    x: Shape,
    kernel: Shape,
    *,
    result: AnyShape,
    window: Sequence[WindowAxis],
    dim_labels: ConvAxes,
    feature_group_count: int,
    batch_group_count: int,
    **precision: Any,
) -> Shape:
    axes, every_axis = dim_labels, list(range(len(window) + 2))
    labelled = [sorted((*axes[i : i + 2], *axes[i + 2])) for i in (0, 3, 6)]  # type: ignore[misc]
    if labelled != [every_axis] * 3 or not x.rank == kernel.rank == len(every_axis):
        raise ShapeError(f"dim_labels and window must cover each axis of {x} and {kernel} once", attr="dim_labels")
    checks.window([x.dims[d] for d in axes.input_spatial], window)
    if [w.size for w in window] != [kernel.dims[d] for d in axes.kernel_spatial]:
        raise ShapeError(f"the window's sizes must be the spatial sizes of {kernel}", attr="window")
    batch, features = x.dims[axes.input_batch], kernel.dims[axes.kernel_output]
    if min(feature_group_count, batch_group_count) != 1:
        raise ShapeError("group counts must be positive, and one of them 1", attr="feature_group_count")
    if x.dims[axes.input_feature] != kernel.dims[axes.kernel_input] * feature_group_count:
        raise ShapeError(f"the features of {x} must be {feature_group_count} times the input features of {kernel}")
    if batch % batch_group_count or features % (feature_group_count * batch_group_count):
        raise ShapeError(f"the group counts must divide the batch of {x} and the output features of {kernel}")
    dims = {axes.output_batch: batch // batch_group_count, axes.output_feature: features}
    dims |= {out: w.positions(x.dims[d]) for out, d, w in zip(axes.output_spatial, axes.input_spatial, window)}
    return Shape(as_array(result).dtype, [dims[d] for d in every_axis])


def fft(x: Shape, *, fft_type: str, fft_length: Dims) -> Shape:
    checks.kind(x, "f" if fft_type == "RFFT" else "c")
    if x.dtype.real not in (F32, F64):
        raise ShapeError(f"a transform needs 32- or 64-bit floats, not {x}")
    if not 1 <= len(fft_length) <= min(3, x.rank) or min(fft_length) < 0:
        raise ShapeError(f"fft_length must give one to three of the last sizes of {x}", attr="fft_length")
    batch, half = x.dims[: -len(fft_length)], (*fft_length[:-1], fft_length[-1] and fft_length[-1] // 2 + 1)
    if x.dims[len(batch) :] != (half if fft_type == "IRFFT" else fft_length):
        raise ShapeError(f"{x} does not match fft_length {list(fft_length)}", attr="fft_length")
    dtype = x.dtype.real if fft_type == "IRFFT" else x.dtype.complex
    return Shape(dtype, batch + (half if fft_type == "RFFT" else fft_length))


def cholesky(a: Shape, *, lower: bool = True) -> Shape:
    checks.kind(a, "fc")
    if a.rank < 2 or a.dims[-1] != a.dims[-2]:
        raise ShapeError(f"expected square matrices, not {a}")
    return a.with_dims(a.dims)


def triangular_solve(a: Shape, b: Shape, *, left_side: bool, **options: Any) -> Shape:
    cholesky(a)
    alike = a.dtype is b.dtype and a.rank == b.rank and a.dims[:-2] == b.dims[:-2]
    if not alike or a.dims[-1] != b.dims[-2 if left_side else -1]:
        raise ShapeError(f"{a} cannot solve {b} from the {'left' if left_side else 'right'}")
    return b.with_dims(b.dims)
