"""A GEMM or a convolution, with its epilogue, as a library sees it. In XLA: GemmConfig and GpuConvConfig.

It is plain data, with no trace of the instructions that it came from.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from hlow.ir import Dims, DType, Shape
from hlow.ir.shapes import strides_of


class ProblemKind(StrEnum):
    """A convolution's arrays are x[n, c, ...], w[k, c / groups, ...] and y[n, k, ...]. It does not flip w."""

    MATMUL = "matmul"  # [batch, rows, columns], from [batch, rows, depth] and [batch, depth, columns]
    FORWARD = "convolution"  # y, from x and w
    INPUT_GRADIENT = "input_gradient"  # x, from y and w
    FILTER_GRADIENT = "filter_gradient"  # w, from x and y


class View(NamedTuple):
    """An array with no gaps, whose axes may lie in any order. Strides count elements."""

    dtype: DType
    dims: Dims
    strides: Dims

    @staticmethod
    def features_last(dtype: DType, dims: Dims) -> View:
        first, *spatial, one = strides_of((dims[0], *dims[2:], dims[1]))
        return View(dtype, dims, (first, one, *spatial))

    @property
    def nbytes(self) -> int:
        return math.prod(self.dims) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{Shape(self.dtype, self.dims)}/({','.join(map(str, self.strides))})"


class SpatialAxis(NamedTuple):
    """How a filter moves along one axis of x, which has zeros `before` and `after` it."""

    before: int
    after: int
    stride: int
    dilation: int


@dataclass(frozen=True)
class ProblemDescription:
    """`activation(alpha * (lhs x rhs) + beta * side + bias)`, rounded once, where x is the matmul or convolution.

    The side input and the bias have the result's type, and the side input has its layout.
    """

    kind: ProblemKind
    lhs: View
    rhs: View
    result: View
    window: tuple[SpatialAxis, ...] = ()
    alpha: float = 1.0
    beta: float = 0.0  # 0 if there is no side input
    has_bias: bool = False
    activation: str = ""  # or "relu", or "gelu" in its tanh form
    may_use_tf32: bool = False
    is_tuned: bool = False  # whether the library's algorithms are autotuned, or its first choice is taken

    @property
    def bias_axis(self) -> int:
        """Columns or features: the axis along which the result is contiguous."""
        return 2 if self.kind is ProblemKind.MATMUL else 1

    @property
    def arrays(self) -> dict[str, View]:
        """The operands, in order, and then the result."""
        length, axes = self.result.dims[self.bias_axis], range(len(self.result.dims))
        dims, strides = zip(*[(length, 1) if axis == self.bias_axis else (1, length) for axis in axes])
        side = {"side": self.result} if self.beta else {}
        bias = {"bias": View(self.result.dtype, dims, strides)} if self.has_bias else {}
        return {"lhs": self.lhs, "rhs": self.rhs, **side, **bias, "result": self.result}

    def __str__(self) -> str:
        text = f"{self.lhs} x {self.rhs}" + "".join(f" {tuple(axis)}" for axis in self.window)
        if self.alpha != 1:
            text = f"{self.alpha} * {text}"
        if self.may_use_tf32:
            text += " in tf32"
        if self.beta:
            text += f" + {self.beta} * side"
        if self.has_bias:
            text += " + bias"
        text = f"{self.activation}({text})" if self.activation else text
        return text if self.result.dtype is self.lhs.dtype else f"{text} as {self.result.dtype}"
