"""Elementwise ops on preds and integers. Each takes 64-bit operands, and its result is then wrapped to `bits`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hlow.ir import Op
from hlow.ir.trees import Array


def _unsigned(x: Array, bits: int) -> Array:
    return x.astype(np.uint64) & np.uint64((1 << bits) - 1)


def _signed(x: Array, bits: int) -> Array:
    return x.astype(np.int64) << (64 - bits) >> (64 - bits)


def _remainder(x: Array, y: Array) -> Array:
    return np.where(y == 0, x, np.fmod(x, np.where((y == 0) | (y == -1), 1, y)))


def _divide(x: Array, y: Array) -> Array:
    exact = (x - _remainder(x, y)) // np.where((y == 0) | (y == -1), 1, y)
    return np.where(y == 0, ~np.zeros_like(x), np.where(y == -1, -x, exact))


def _power(x: Array, y: Array) -> Array:
    result, square = np.ones_like(x), x
    exponent: Array = y.astype(np.uint64)
    while exponent.any():
        result = np.where(exponent & 1, result * square, result)
        square, exponent = square * square, exponent >> 1
    return np.where((y < 0) & (abs(x) != 1), 0, result)


def _multiply_high(x: Array, y: Array, bits: int) -> Array:
    return np.asarray((x.astype(object) * y.astype(object)) >> bits, x.dtype)


def _shift_left(x: Array, y: Array, bits: int) -> Array:
    return np.where(_unsigned(y, bits) < bits, x << (y & 63), 0)


def _shift_right_logical(x: Array, y: Array, bits: int) -> Array:
    return np.where(_unsigned(y, bits) < bits, _unsigned(x, bits) >> _unsigned(y, 6), 0)


def _shift_right_arithmetic(x: Array, y: Array, bits: int) -> Array:
    return _signed(x, bits) >> np.minimum(_unsigned(y, bits), 63).astype(np.int64)


def _count_ones(x: Array, bits: int) -> Array:
    return np.asarray(np.bitwise_count(_unsigned(x, bits)))


def _count_leading_zeros(x: Array, bits: int) -> Array:
    smeared = _unsigned(x, bits)
    for distance in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> distance
    return bits - _count_ones(smeared, bits)


def _not(x: Array, bits: int) -> Array:
    return _unsigned(~x, bits)


FUNCTIONS: dict[Op, Callable[..., Array]] = {
    Op.ADD: np.add,
    Op.SUBTRACT: np.subtract,
    Op.MULTIPLY: np.multiply,
    Op.DIVIDE: _divide,
    Op.REMAINDER: _remainder,
    Op.POWER: _power,
    Op.MAXIMUM: np.maximum,
    Op.MINIMUM: np.minimum,
    Op.NEGATE: np.negative,
    Op.SIGN: np.sign,
    Op.ABS: np.abs,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
}

# These take the type's width after their operands.
SIZED_FUNCTIONS: dict[Op, Callable[..., Array]] = {
    Op.NOT: _not,
    Op.MULHI: _multiply_high,
    Op.SHIFT_LEFT: _shift_left,
    Op.SHIFT_RIGHT_LOGICAL: _shift_right_logical,
    Op.SHIFT_RIGHT_ARITHMETIC: _shift_right_arithmetic,
    Op.POPCNT: _count_ones,
    Op.COUNT_LEADING_ZEROS: _count_leading_zeros,
}
