"""Small tools for writing floating-point decompositions.

The error-free ones hold whether or not a product is fused into its add: every product that may be fused is exact.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np

from hlow.errors import ShapeError
from hlow.ir import Node, Op
from hlow.ir.build import convert, reinterpret, select
from hlow.ir.dtypes import DType
from hlow.ir.records import NamedTuple


def _unary(op: Op) -> Callable[[Node], Node]:
    return lambda x: x.apply(op)


sqrt, floor, nearest_integer = _unary(Op.SQRT), _unary(Op.FLOOR), _unary(Op.ROUND_NEAREST_EVEN)
exp, expm1 = _unary(Op.EXPONENTIAL), _unary(Op.EXPONENTIAL_MINUS_ONE)
log, log1p = _unary(Op.LOG), _unary(Op.LOG_PLUS_ONE)
sin, cos, tan = _unary(Op.SINE), _unary(Op.COSINE), _unary(Op.TAN)
is_finite = _unary(Op.IS_FINITE)


def check_float(x: Node) -> None:
    if not x.dtype.is_float:
        raise ShapeError(f"expected real floating-point elements, not {x.shape}")


def widened(decomposition: Callable[..., Node]) -> Callable[..., Node]:
    """Extend a decomposition for f32 and f64 to the narrow floats, which go through f32 and round once."""

    @wraps(decomposition)
    def any_float(*operands: Node) -> Node:
        check_float(operands[0])
        return convert(decomposition(*(convert(x, x.dtype.accumulator) for x in operands)), operands[0].dtype)

    return any_float


def cases(*choices: Any) -> Node:
    """`cases(p, a, q, b, c)` is a where p holds, else b where q holds, else c. Either b or c must be a node."""
    result = choices[-1]
    for i in range(len(choices) - 3, -1, -2):
        result = select(choices[i], choices[i + 1], result)
    assert isinstance(result, Node)
    return result


def is_nan(x: Node) -> Node:
    return x.ne(x)


def is_inf(x: Node) -> Node:
    return abs(x).eq(np.inf)


def bits_of(x: Node) -> Node:
    return reinterpret(x, DType.integer(x.dtype.bits, signed=False))


def sign_bit(x: Node) -> Node:
    """An unsigned integer that holds only the sign of `x`."""
    return bits_of(x) & (1 << (x.dtype.bits - 1))


def with_sign_of(x: Node, magnitude: Any) -> Node:
    return reinterpret(bits_of(abs(x.filled(magnitude))) | sign_bit(x), x.dtype)


def rounded(value: float, dtype: DType) -> float:
    return float(dtype.numpy.type(value))


def two_sum(x: Node, y: Node) -> tuple[Node, Node]:
    """The rounded sum, and what the rounding lost."""
    total = x + y
    y_kept = total - x
    return total, (x - (total - y_kept)) + (y - y_kept)


def two_square(x: Node) -> tuple[Node, Node]:
    """The rounded square, and what the rounding lost."""
    low_bits = x.dtype.finfo.nmant // 2 + 1
    high = reinterpret((bits_of(x) + (1 << low_bits - 1)) >> low_bits << low_bits, x.dtype)
    low, square = x - high, x * x
    return square, ((high * high - square) + (high + high) * low) + low * low


def hypot(x: Node, y: Node) -> Node:
    """sqrt(x² + y²), with no square out of range. An infinity wins over a NaN."""
    exponents = x.dtype.finfo.maxexp
    limit, factor = 2.0 ** (exponents // 3), 2.0 ** (exponents * 3 // 4)
    size = abs(x).apply(Op.MAXIMUM, abs(y))
    large, small, one = size > limit, size < 1 / limit, x.filled(1)
    scale, unscale = cases(large, 1 / factor, small, factor, one), cases(large, factor, small, 1 / factor, one)
    u, v = x * scale, y * scale
    return select(is_inf(x) | is_inf(y), np.inf, sqrt(u * u + v * v) * unscale)


class Piece(NamedTuple):
    """A polynomial in powers of (t - centre), lowest first, that serves for arguments below `limit`."""

    limit: float
    centre: float
    coefficients: tuple[float, ...]


class Piecewise:
    """The pieces of one function, and the piece that each element of `x` falls in. A NaN falls in the last."""

    def __init__(self, table: dict[DType, tuple[Piece, ...]], x: Node) -> None:
        self.pieces = table[x.dtype]
        self.x = x
        self.below = [x < piece.limit for piece in self.pieces[:-1]]

    def choose(self, *values: Any) -> Node:
        """For each element, the value that goes with its piece. The last value serves for all later pieces."""
        result = self.x.filled(values[-1])
        for below, value in reversed(list(zip(self.below, values[:-1]))):
            result = select(below, value, result)
        return result

    def polynomial(self, *variables: Node) -> Node:
        """Each element's own polynomial, at its own variable. Selecting coefficients is cheaper than results."""
        t = self.choose(*variables)
        if any(piece.centre for piece in self.pieces):
            t = t - self._constant([piece.centre for piece in self.pieces])
        terms = max(len(piece.coefficients) for piece in self.pieces)
        columns = zip(*(piece.coefficients + (0.0,) * (terms - len(piece.coefficients)) for piece in self.pieces))
        return horner(t, [self._constant(list(column)) for column in columns])

    def _constant(self, values: list[float]) -> Node:
        while len(values) > 1 and values[-1] == values[-2]:
            values.pop()
        return self.choose(*values)


def horner(t: Node, coefficients: Sequence[Any]) -> Node:
    """The polynomial with these coefficients, lowest power first."""
    result = t.filled(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result * t + coefficient
    return result


def split_horner(t: Node, coefficients: Sequence[float]) -> Node:
    """The same in half the latency: above the two lowest, which decide the rounding, odd and even powers go apart."""
    even, odd = (horner(t * t, coefficients[first::2]) for first in (2, 3))
    return horner(t, [*coefficients[:2], odd * t + even])


def is_negative_zero(x: Node) -> Node:
    return reinterpret(x, DType.integer(x.dtype.bits, signed=False)).eq(1 << (x.dtype.bits - 1))
