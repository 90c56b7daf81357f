"""The three batch-norm ops, computed in f64."""

from __future__ import annotations

import math

import numpy as np

from hlow.interpreter.casts import dtype_of, narrowed, widened
from hlow.ir.shapes import other_axes
from hlow.ir.trees import Array


def _sum(x: Array, feature_index: int) -> Array:
    return np.asarray(x.sum(other_axes(x.ndim, [feature_index]), keepdims=True))


def _mean(x: Array, feature_index: int) -> Array:
    return _sum(x, feature_index) / math.prod(x.shape[d] for d in other_axes(x.ndim, [feature_index]))


def _along(x: Array, feature_index: int, *statistics: Array) -> list[Array]:
    return [np.expand_dims(widened(each), other_axes(x.ndim, [feature_index])) for each in statistics]


def inference(x: Array, *statistics: Array, epsilon: float, feature_index: int) -> Array:
    scale, offset, mean, variance = _along(x, feature_index, *statistics)
    return narrowed((widened(x) - mean) / np.sqrt(variance + epsilon) * scale + offset, dtype_of(x))


def training(x: Array, scale: Array, offset: Array, *, epsilon: float, feature_index: int) -> tuple[Array, ...]:
    mean = _mean(widened(x), feature_index)
    moments = mean.ravel(), _mean((widened(x) - mean) ** 2, feature_index).ravel()
    out = inference(x, scale, offset, *moments, epsilon=epsilon, feature_index=feature_index)
    return out, *[narrowed(each, dtype_of(scale)) for each in moments]


def grad(x: Array, *others: Array, epsilon: float, feature_index: int) -> tuple[Array, ...]:
    (scale, mean, variance), gradient = _along(x, feature_index, *others[:3]), widened(others[3])
    deviation = np.sqrt(variance + epsilon)
    normal = (widened(x) - mean) / deviation
    centred = gradient - _mean(gradient, feature_index) - normal * _mean(gradient * normal, feature_index)
    sums = _sum(gradient * normal, feature_index), _sum(gradient, feature_index)
    return narrowed(scale / deviation * centred, dtype_of(x)), *[narrowed(s.ravel(), dtype_of(others[0])) for s in sums]
