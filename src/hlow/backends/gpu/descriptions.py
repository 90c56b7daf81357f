"""A product as a library sees it: plain data, with no trace of the instructions that it came from."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, NamedTuple

from hlow.ir import Dims, DType, Node, Op, Shape, TupleShape, build, make
from hlow.ir.dtypes import F32
from hlow.ir.shapes import inverse_permutation, strides_of


class Kind(StrEnum):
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


class Sliding(NamedTuple):
    """How a filter moves along one axis of x, which has zeros `before` and `after` it."""

    before: int
    after: int
    stride: int
    dilation: int


@dataclass(frozen=True)
class Description:
    """`activation(alpha * product + beta * side + bias)`, rounded once.

    The side input and the bias have the result's type, and the side input has its layout.
    """

    kind: Kind
    lhs: View
    rhs: View
    result: View
    window: tuple[Sliding, ...] = ()
    alpha: float = 1.0
    beta: float = 0.0  # 0 if there is no side input
    has_bias: bool = False
    activation: str = ""  # or "relu", or "gelu" in its tanh form
    may_use_tf32: bool = False
    is_tuned: bool = False  # whether the library's algorithms are timed, or its first choice is taken

    @property
    def bias_axis(self) -> int:
        """Columns or features: the axis along which the result is contiguous."""
        return 2 if self.kind is Kind.MATMUL else 1

    @property
    def arrays(self) -> dict[str, View]:
        """The operands, in order, and then the result."""
        length, axes = self.result.dims[self.bias_axis], range(len(self.result.dims))
        dims, strides = zip(*[(length, 1) if axis == self.bias_axis else (1, length) for axis in axes])
        side = {"side": self.result} if self.beta else {}
        bias = {"bias": View(self.result.dtype, dims, strides)} if self.has_bias else {}
        return {"lhs": self.lhs, "rhs": self.rhs, **side, **bias, "result": self.result}

    def __str__(self) -> str:
        text = f"{self.alpha} * " * (self.alpha != 1) + f"{self.lhs} x {self.rhs}"
        text += "".join(f" {tuple(axis)}" for axis in self.window) + " in tf32" * self.may_use_tf32
        text += f" + {self.beta} * side" * bool(self.beta) + " + bias" * self.has_bias
        text = f"{self.activation}({text})" if self.activation else text
        return text if self.result.dtype is self.lhs.dtype else f"{text} as {self.result.dtype}"


def description_of(routine: Node) -> Description | None:
    return next((x for x in routine.attrs["options"] if isinstance(x, Description)), None)


class Move(NamedTuple):
    """A transpose, and then a reshape."""

    order: Dims
    dims: Dims

    def apply(self, x: Node) -> Node:
        return build.reshape(build.transpose(x, self.order), self.dims)

    def undo(self, x: Node, dims: Dims) -> Node:
        return build.transpose(build.reshape(x, [dims[d] for d in self.order]), inverse_permutation(self.order))


@dataclass(frozen=True)
class Offer:
    """A library call that could stand for some instructions, of which only the last is used by any other."""

    description: Description
    covered: tuple[Node, ...]
    operands: tuple[tuple[Node, Callable[[Node], Node]], ...]  # an instruction, and how to lay it out for the library
    stored: Dims  # the result's axes, as they lie in memory
    moves: tuple[Move, ...]  # from that to the last instruction's result

    def described(self, **changes: Any) -> Offer:
        return replace(self, description=replace(self.description, **changes))

    def widened(self) -> Offer:
        """A product of narrow floats as one of f32. TF32 holds them exactly."""

        def wide(lay_out: Callable[[Node], Node]) -> Callable[[Node], Node]:
            return lambda x: build.convert(lay_out(x), F32)

        lhs, rhs = (view._replace(dtype=F32) for view in (self.description.lhs, self.description.rhs))
        operands = tuple((x, wide(lay_out)) for x, lay_out in self.operands)
        return replace(self, operands=operands).described(lhs=lhs, rhs=rhs, may_use_tf32=True)

    def as_stored(self, x: Node) -> Node:
        """An array like the last instruction's result, laid out like the library's."""
        for move, dims in reversed(list(zip(self.moves, [self.stored, *[move.dims for move in self.moves]]))):
            x = move.undo(x, dims)
        return x

    def built(self, renewed: Callable[[Node], Node]) -> Node:
        product, described = self.covered[0], self.description
        routine = make(
            Op.LIBRARY_CALL,
            *[lay_out(renewed(x)) for x, lay_out in self.operands],
            shape=TupleShape((Shape(described.result.dtype, self.stored),)),
            origin=product.origin,
            name=described.kind.value,
            options=(described,),
        )
        result = build.element(routine, 0)
        for move in self.moves:
            result = move.apply(result)
        return result
