"""Dots, convolutions and Fourier transforms, each summed in 64-bit numbers and rounded once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hlow.interpreter.casts import convert, dtype_of, narrowed, widened
from hlow.interpreter.movement import window_taps
from hlow.ir import Dims, DType, Shape
from hlow.ir.attributes import ConvAxes, WindowAxis
from hlow.ir.shapes import inverse_permutation, other_axes
from hlow.ir.trees import Array


def _factor(x: Array, result: DType) -> Array:
    return widened(x if dtype_of(x).kind == result.kind else convert(x, result))


def _matmul(x: Array, y: Array) -> Array:
    """Complex numbers go by parts, since BLAS scales its result by 1 + 0i, which turns an infinity to NaN."""
    if not np.iscomplexobj(x):
        return np.asarray(x @ y)
    parts = x.real @ y.real - x.imag @ y.imag, x.real @ y.imag + x.imag @ y.real
    return np.stack(parts, -1).view(x.dtype)[..., 0]


def _grouped(x: Array, *groups: Dims) -> Array:
    """One axis for each group of axes."""
    order = [d for group in groups for d in group]
    return x.transpose(order).reshape([math.prod(x.shape[d] for d in group) for group in groups])


def dot(
    x: Array,
    y: Array,
    *,
    result: Shape,
    lhs_batch_dims: Dims,
    lhs_contracting_dims: Dims,
    rhs_batch_dims: Dims,
    rhs_contracting_dims: Dims,
    **precision: Any,
) -> Array:
    rows = other_axes(x.ndim, lhs_batch_dims, lhs_contracting_dims)
    columns = other_axes(y.ndim, rhs_batch_dims, rhs_contracting_dims)
    left = _grouped(_factor(x, result.dtype), lhs_batch_dims, rows, lhs_contracting_dims)
    right = _grouped(_factor(y, result.dtype), rhs_batch_dims, rhs_contracting_dims, columns)
    return narrowed(_matmul(left, right), result.dtype).reshape(result.dims)


def ragged_dot(
    x: Array, y: Array, group_sizes: Array, *, result: Shape, lhs_ragged_dims: Dims, rhs_group_dims: Dims, **axes: Any
) -> Array:
    (ragged,), out = lhs_ragged_dims, np.zeros(result.dims, result.dtype.numpy)
    batch, summed = axes["lhs_batch_dims"], axes["lhs_contracting_dims"]
    if ragged in batch:
        return dot(x, y, result=result, **axes)
    ends = np.cumsum(group_sizes.astype(np.int64), -1)[..., None]
    starts, place = ends - group_sizes.astype(np.int64)[..., None], np.arange(x.shape[ragged])
    members = np.moveaxis((starts <= place) & (place < ends), -2, 0)  # group, the axes before the ragged one, it
    if ragged in summed:
        lefts, rights = batch + summed, axes["rhs_batch_dims"] + axes["rhs_contracting_dims"]
        count = lefts.index(ragged) + 1
        for group, member in enumerate(members):
            parts = _masked(x, lefts[:count], member), _masked(y, rights[:count], member)
            out[group] = dot(*parts, result=result.with_dims(result.dims[1:]), **axes)
        return out
    count = (batch + other_axes(x.ndim, batch, summed)).index(ragged) + 1
    for group, member in enumerate(members):
        whole = dot(x, y.take([group], rhs_group_dims[0]), result=result, **axes)
        out = np.where(member.reshape(member.shape + (1,) * (result.rank - count)), whole, out)
    return out


def _masked(x: Array, axes: Dims, keep: Array) -> Array:
    last = range(-len(axes), 0)
    return np.moveaxis(np.where(keep, np.moveaxis(x, axes, last), np.zeros((), x.dtype)), last, axes)


def convolution(
    x: Array,
    kernel: Array,
    *,
    result: Shape,
    window: Sequence[WindowAxis],
    dim_labels: ConvAxes,
    feature_group_count: int,
    batch_group_count: int,
    **precision: Any,
) -> Array:
    axes, groups = dim_labels, feature_group_count * batch_group_count
    x = _factor(x, result.dtype).transpose(axes.input_batch, *axes.input_spatial, axes.input_feature)
    kernel = _factor(kernel, result.dtype).transpose(*axes.kernel_spatial, axes.kernel_input, axes.kernel_output)
    kernel = np.flip(kernel, tuple(d for d, w in enumerate(window) if w.reversed))
    order = (axes.output_batch, *axes.output_spatial, axes.output_feature)
    dims = [result.dims[d] for d in order]
    points, inputs, outputs = math.prod(dims[:-1]), kernel.shape[-2], kernel.shape[-1] // groups
    total = np.zeros((groups, points, outputs), x.dtype)
    taps = window_taps(x, np.zeros((), x.dtype), [WindowAxis(), *window, WindowAxis()])
    for tap, is_hole, place in zip(taps, _holes(x.shape[1:-1], window), np.ndindex(kernel.shape[:-2])):
        left = tap.reshape(batch_group_count, points, feature_group_count, inputs).swapaxes(1, 2)
        right = kernel[place].reshape(inputs, groups, outputs).swapaxes(0, 1)
        terms = _matmul(left.reshape(groups, points, inputs), right)
        terms[:, np.broadcast_to(is_hole, dims[:-1]).ravel()] = 0
        total += terms
    return narrowed(total.swapaxes(0, 1).reshape(dims), result.dtype).transpose(inverse_permutation(order))


def _holes(lengths: Dims, window: Sequence[WindowAxis]) -> Iterator[Array]:
    """For each tap, the outputs for which it lies between the elements of a dilated input."""
    dilated = np.ones([n and (n - 1) * w.base_dilation + 1 for n, w in zip(lengths, window)], bool)
    dilated[tuple(slice(None, None, w.base_dilation) for w in window)] = False
    return window_taps(dilated, np.zeros((), bool), [w._replace(base_dilation=1) for w in window])


def fft(x: Array, *, result: Shape, fft_type: str, fft_length: Dims) -> Array:
    if not x.size or not result.size:
        return np.zeros(result.dims, result.dtype.numpy)
    transform = getattr(np.fft, f"{fft_type.lower()}n")
    return narrowed(transform(widened(x), fft_length, range(-len(fft_length), 0)), result.dtype)
