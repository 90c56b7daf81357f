"""Epilogues: the scaling and activation that cuBLAS and cuDNN apply to a GEMM or a convolution."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from hlow.decompositions.custom_calls.registry import CustomCall, Results
from hlow.errors import ShapeError, UnsupportedError
from hlow.ir import DType, Node, Op, build, make

GELU_CUBIC = 0.044715  # in the tanh form, which is cuBLASLt's


def _gelu(x: Node) -> Node:
    return x * 0.5 * (make(Op.TANH, (x + x * x * x * GELU_CUBIC) * math.sqrt(2 / math.pi)) + 1)


_ACTIVATIONS: Mapping[str, Callable[[Node], Node]] = {
    "none": lambda x: x,
    "relu": lambda x: x.apply(Op.MAXIMUM, 0),
    "relu6": lambda x: x.apply(Op.MAXIMUM, 0).apply(Op.MINIMUM, 6),
    "elu": lambda x: build.select(x > 0, x, make(Op.EXPONENTIAL_MINUS_ONE, x)),
    "gelu": _gelu,
    "geluexact": lambda x: x * 0.5 * (make(Op.ERF, x * math.sqrt(0.5)) + 1),
    "sigmoid": lambda x: make(Op.LOGISTIC, x),
    "silu": lambda x: x * make(Op.LOGISTIC, x),
    "tanh": lambda x: make(Op.TANH, x),
}


def activated(name: str, x: Node) -> Node:
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {name} is not supported")
    return _ACTIVATIONS[name](x)


def scaled(x: Node, factor: complex, dtype: DType) -> Node:
    x = build.convert(x, dtype)
    if factor.imag and not dtype.is_complex:
        raise ShapeError(f"{x.shape} cannot be scaled by {factor}")
    if dtype.is_integer and not (factor.real.is_integer() and dtype.min <= factor.real <= dtype.max):
        raise ShapeError(f"{x.shape} cannot be scaled by {factor.real}")
    return x if factor == 1 else x * (factor if dtype.is_complex else factor.real)


def with_workspace(call: CustomCall, *results: Node) -> Results:
    return [*results, None] if len(call.results) > len(results) else results
