"""Range reduction of an angle by pi/2: Cody-Waite for a moderate one, and Payne-Hanek, out of line, for a huge one."""

from __future__ import annotations

import math

from hlow.codegen.math.basics import FORMATS, PI, fast_two_sum, fused, multiply_add, pieces, raw
from hlow.codegen.math.coefficients import TURNS_PER_RADIAN
from hlow.ir.dtypes import F32, F64, S32, S64, U64, DType
from hlow.llvm.builder import Kernel, Unit, kernel_of
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value

# Up to here, pi/2 in three floats is precise enough.
_MODERATE = {F32: 2.0**20, F64: 2.0**40}
_TABLE_POINT = 1272  # TURNS_PER_RADIAN has this many bits after the point
_WHOLE_BIAS = 1023 + 52  # of an f64's exponent, when its significand is read as a whole number


def reduced(x: Value) -> tuple[Value, Value]:
    """r, of about pi/4 at most, and an integer whose lowest two bits are those of n, such that x = n pi/2 + r."""
    k = kernel_of(x)
    keys = f"angle {x}", f"quadrant {x}"
    if keys[0] not in k.known or not k.known[keys[0]].scope.is_open:
        with k.hoisted(k.home(x)):  # a branch is not pure, so CSE and LICM are done by hand
            k.known.update(zip(keys, _reduced(x)))
    return k.known[keys[0]], k.known[keys[1]]


def _reduced(x: Value) -> tuple[Value, Value]:
    k, form = kernel_of(x), FORMATS[x.dtype]
    rounded, r = multiply_add(x, 2 / math.pi, form.rounder), x
    precision = form.mantissa_bits + 1
    for piece in pieces(PI / 2, precision, precision, precision):  # Cody-Waite
        r = fused(rounded - form.rounder, -piece, r)
    results = k.variable(r), k.variable(raw(rounded))
    with k.when(k.any(abs(x) > _MODERATE[x.dtype]), rarely=True):
        rows = [Pointer.stack(k, x.lanes * x.dtype.itemsize, x.dtype.itemsize) for _ in range(3)]
        for row, value in zip(rows, (x, r, rounded)):
            row.store(value)
        k.do(k.call_text("void", _huge_angle_function(k.unit, x.dtype, rows[0].space), *rows, f"i32 {x.lanes}"))
        for result, row in zip(results, rows[1:]):
            result.set(row.load(result.dtype, x.lanes))
    return results[0].get(), results[1].get()


def _huge_angle_function(unit: Unit, dtype: DType, space: int) -> str:
    """A function that mends r and n for those of some angles that are huge. A module has one for each type."""

    def define(k: Kernel) -> None:
        angles, rests, quadrants = (Pointer.parameter(k, space=space) for _ in range(3))
        with k.loop(0, k.parameter(S32)) as i:
            x = angles.at(i, dtype).load(dtype)
            with k.when(abs(x) > _MODERATE[dtype]):
                r, n = _payne_hanek(x.cast(F64))
                rests.at(i, dtype).store(r.cast(dtype) + (x - x))  # NaN for an infinite angle
                quadrants.at(i, dtype).store(n.cast(raw(x).dtype))

    return unit.outline(f"hlow_huge_angles_{dtype}", define, "cold")


def _payne_hanek(x: Value) -> tuple[Value, Value]:
    """x is a whole number times 2^e, so only some 190 bits of 1 / (2 pi) bear on its fraction of a turn."""
    k, bits = kernel_of(x), raw(x)
    # The table is read from a whole byte, so the whole number is shifted up by what that leaves over.
    lowest_bit = (_TABLE_POINT - 192 + _WHOLE_BIAS + 7) - ((bits >> 52) & 0x7FF)
    whole = (((bits & ((1 << 52) - 1)) | (1 << 52)) << (~lowest_bit & 7)).bitcast(S64)
    window = Pointer.table(k, TURNS_PER_RADIAN.to_bytes(168, "little")).at(lowest_bit >> 3)

    def wide(text: str) -> str:
        return k.here(U64, 1, text).name  # an i192, which no DType stands for

    factor = wide(f"sext {k.select(x < 0, -whole, whole)} to i192")
    turns = wide(f"mul i192 {factor}, {wide(f'load i192, {window}, align 1')}")

    def ending_at(bit: int) -> Value:
        return k.here(S64, 1, f"trunc i192 {wide(f'lshr i192 {turns}, {bit}')} to i64")

    # The top two bits count quarter turns. The rest, read as signed, are r: in three parts that floats hold exactly.
    quadrant = (ending_at(128) + (1 << 61)) >> 62
    head = (ending_at(126) >> 20).cast(F64) * 2.0**-44
    middle, tail = ((ending_at(bit) & ((1 << 44) - 1)).cast(F64) * 2.0 ** (bit - 190) for bit in (102, 58))
    high, low = fast_two_sum(head, middle)
    right_angle, right_angle_low = pieces(PI / 2, 53, 53)
    return fused(high, right_angle, multiply_add(high, right_angle_low, (low + tail) * right_angle)), quadrant
