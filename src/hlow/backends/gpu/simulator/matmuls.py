"""The simulator's stand-in for cuBLASLt and cuDNN: it computes a GEMM or a convolution from its description alone."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np

from hlow.backends.gpu.descriptions import ProblemDescription, ProblemKind, View
from hlow.backends.gpu.runtime.driver import HostArray
from hlow.decompositions.custom_calls.epilogues import GELU_CUBIC

_DROPPED_BITS = 13  # of an f32's significand, in TF32


def compute(description: ProblemDescription, addresses: Sequence[int]) -> None:
    arrays = {name: _at(address, view) for (name, view), address in zip(description.arrays.items(), addresses)}
    result = arrays.pop("result")
    wide = np.dtype({"i": "int64", "c": "complex128"}.get(result.dtype.kind, "float64"))
    with np.errstate(all="ignore"):
        lhs, rhs = (
            (_as_tf32(arrays[x]) if description.may_use_tf32 else arrays[x]).astype(wide) for x in ("lhs", "rhs")
        )
        total = lhs @ rhs if description.kind is ProblemKind.MATMUL else _convolved(description, lhs, rhs)
        if description.alpha != 1:
            total *= description.alpha
        if description.beta:
            total += description.beta * arrays["side"].astype(wide)
        if description.has_bias:
            total += arrays["bias"]
        if description.activation == "gelu":
            total *= (1 + np.tanh(np.sqrt(2 / np.pi) * (total + GELU_CUBIC * total**3))) / 2
        result[...] = np.maximum(total, 0) if description.activation == "relu" else total


def _at(address: int, view: View) -> HostArray:
    """NumPy refuses strides that reach outside the memory."""
    memory = memoryview((ctypes.c_char * view.nbytes).from_address(address))
    return np.ndarray(view.dims, view.dtype.numpy, memory, strides=[n * view.dtype.itemsize for n in view.strides])


def _as_tf32(x: HostArray) -> HostArray:
    bits = np.ascontiguousarray(x).view(np.uint32)
    half = 1 << (_DROPPED_BITS - 1)
    rounded = ((bits + half) >> _DROPPED_BITS << _DROPPED_BITS).view(x.dtype)
    return np.where(np.isfinite(rounded) & np.isfinite(x), rounded, x)


def _convolved(description: ProblemDescription, lhs: HostArray, rhs: HostArray) -> HostArray:
    """All three kinds sum the same products, one tap of the filter at a time."""
    kind, window = description.kind, description.window
    made = np.zeros(description.result.dims, lhs.dtype)
    roles = {ProblemKind.FORWARD: (lhs, rhs, made), ProblemKind.INPUT_GRADIENT: (made, rhs, lhs)}
    x, w, y = roles.get(kind, (lhs, made, rhs))
    padded = np.pad(x, [(0, 0), (0, 0), *[(axis.before, axis.after) for axis in window]])
    groups, (n, k, *points), c = x.shape[1] // w.shape[1], y.shape, w.shape[1]
    for tap in np.ndindex(*w.shape[2:]):
        places = [
            slice(i * axis.dilation, length - (taps - 1 - i) * axis.dilation, axis.stride)
            for i, axis, length, taps in zip(tap, window, padded.shape[2:], w.shape[2:])
        ]
        patch, weights = padded[:, :, *places], w[:, :, *tap]
        assert list(patch.shape[2:]) == points, "the window does not give the size of y"
        xs, ys = patch.reshape(n, groups, c, -1), y.reshape(n, groups, k // groups, -1)
        ws = weights.reshape(groups, -1, c)
        if kind is ProblemKind.FORWARD:
            y += (ws @ xs).reshape(y.shape)
        elif kind is ProblemKind.INPUT_GRADIENT:
            patch += (ws.mT @ ys).reshape(patch.shape)
        else:
            weights += (ys @ xs.mT).sum(0).reshape(weights.shape)
    if kind is ProblemKind.INPUT_GRADIENT:
        return padded[:, :, *[slice(axis.before, axis.before + size) for axis, size in zip(window, x.shape[2:])]]
    return made
