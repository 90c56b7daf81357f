"""Elementwise ops, against Python's integers and fractions and against C99's tables."""

import itertools
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest

from hlow.errors import ShapeError
from hlow.interpreter import evaluate
from hlow.ir import DType, Op, Shape, build, make
from hlow.ir.dtypes import BF16, C64, C128, F16, F32, F64, PRED, S32, S64, U8, U64

INF, NAN = math.inf, math.nan
TYPES = [dtype for dtype in DType if dtype is not DType.TOKEN]


def apply(op, dtype, *columns, **attrs):
    operands = [build.constant(column, dtype) for column in columns]
    return evaluate(build.trace("main", [], lambda: make(op, *operands, **attrs)), [])


def convert(values, source, target):
    return apply(Op.CONVERT, source, values, shape=Shape(target, np.shape(values)))


def spelled(values):
    """Text that tells -0 from 0, and in which NaN equals NaN."""
    return repr(np.asarray(values).astype(complex if np.iscomplexobj(values) else float).tolist())


def truncated(x, y):
    return math.trunc(Fraction(x, y))


INTEGER_MEANINGS = {
    Op.ADD: lambda x, y, bits: x + y,
    Op.MULTIPLY: lambda x, y, bits: x * y,
    Op.MULHI: lambda x, y, bits: x * y >> bits,
    Op.DIVIDE: lambda x, y, bits: truncated(x, y) if y else -1,
    Op.REMAINDER: lambda x, y, bits: x - y * truncated(x, y) if y else x,
    Op.POWER: lambda x, y, bits: pow(x, abs(y), 1 << bits) if y >= 0 or abs(x) == 1 else 0,
    Op.SHIFT_LEFT: lambda x, y, bits: x << y if 0 <= y < bits else 0,
    Op.SHIFT_RIGHT_LOGICAL: lambda x, y, bits: x % (1 << bits) >> y if 0 <= y < bits else 0,
    Op.SHIFT_RIGHT_ARITHMETIC: lambda x, y, bits: (
        (x + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1) >> (y if 0 <= y < bits else bits)
    ),
    Op.POPCNT: lambda x, bits: (x % (1 << bits)).bit_count(),
    Op.COUNT_LEADING_ZEROS: lambda x, bits: bits - (x % (1 << bits)).bit_length(),
    Op.ABS: lambda x, bits: abs(x),
    Op.NOT: lambda x, bits: ~x,
}


@pytest.mark.parametrize("dtype", [dtype for dtype in TYPES if dtype.is_integer], ids=str)
def test_integers_wrap(dtype):
    edges = {dtype.min, dtype.min + 1, -3, -1, 0, 1, 2, 7, dtype.bits - 1, dtype.bits, dtype.max - 1, dtype.max}
    edges = [x for x in edges if dtype.min <= x <= dtype.max]
    for op, meaning in INTEGER_MEANINGS.items():
        rows = list(itertools.product(edges, repeat=op.row.arity))
        wanted = [(meaning(*row, dtype.bits) - dtype.min) % (1 << dtype.bits) + dtype.min for row in rows]
        assert apply(op, dtype, *zip(*rows)).tolist() == wanted, op


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("dims", [(), (0, 2), (3,)])
def test_every_plain_op_gives_an_array_of_its_type(dtype, dims):
    tried = 0
    for op in (op for op in Op if op.elementwise and not op.row.attrs and not op.row.declared):
        try:
            node = make(op, *[build.constant(np.ones(dims), dtype)] * op.row.arity)
        except ShapeError:
            continue
        value, tried = evaluate(build.trace("main", [], lambda node=node: node), []), tried + 1
        assert (type(value), value.dtype, value.shape) == (np.ndarray, node.dtype.numpy, dims), op
    assert tried > 8


@pytest.mark.parametrize(
    ("value", "source", "target", "wanted"),
    [
        (1 + 2**-8 + 2**-40, F64, BF16, 1 + 2**-7),
        (1 + 2**-11 + 2**-40, F64, F16, 1 + 2**-10),
        (1 + 2**-4 + 2**-40, F64, DType.F8E4M3FN, 1.125),
        (2**60 + 2**36 + 1, S64, F32, 2**60 + 2**37),
        (2**63 + 2**55 + 1, U64, BF16, 2**63 + 2**56),
        (-(2**24) - 2**16 - 1, S32, BF16, -(2**24) - 2**17),
        (1e300, F64, BF16, INF),
        (NAN, F32, S32, 0),
        (2.0**63, F64, S64, S64.max),
        (-INF, F32, S64, S64.min),
        (1e30, F32, U64, U64.max),
        (-3.5, F32, U8, 0),
        (-7.9, F16, DType.S4, -7),
        (9, S32, DType.S4, -7),
        (NAN, F32, PRED, True),
        (1j, C64, PRED, False),
        (2.5 + 1j, C128, S32, 2),
    ],
)
def test_a_convert_rounds_once_or_saturates(value, source, target, wanted):
    assert convert(value, source, target).item() == wanted


def test_bits_pack_lowest_first():
    assert apply(Op.BITCAST_CONVERT, U8, [0x2F], shape=Shape(DType.S4, (1, 2))).tolist() == [[-1, 2]]
    assert apply(Op.BITCAST_CONVERT, DType.S4, [-1, 2], shape=Shape(U8)).item() == 0x2F
    assert apply(Op.BITCAST_CONVERT, U8, [0, 0, 0x80, 0x3F], shape=Shape(F32)).item() == 1


@pytest.mark.parametrize("dtype", [BF16, F32, F64], ids=str)
def test_zeros_keep_their_signs_and_nan_propagates(dtype):
    x, y = [0.0, -0.0, NAN, 1], [-0.0, 0.0, 1, NAN]
    assert spelled(apply(Op.MAXIMUM, dtype, x, y)) == spelled([0.0, 0.0, NAN, NAN])
    assert spelled(apply(Op.MINIMUM, dtype, x, y)) == spelled([-0.0, -0.0, NAN, NAN])
    assert spelled(apply(Op.SIGN, dtype, [-0.0, NAN, -3])) == spelled([-0.0, NAN, -1])
    assert spelled(apply(Op.ROUND_NEAREST_AFZ, dtype, [-0.25, 2.5, -0.5, INF])) == spelled([-0.0, 3, -1, INF])
    assert spelled([apply(Op.POWER, dtype, x, 0.5) for x in (-0.0, -INF)]) == spelled([0.0, INF])
    assert spelled(apply(Op.POWER, dtype, [-INF, -2, -2, -0.0, -1], [-(2.0**63), 3, 0.5, -1, INF])) == spelled(
        [0, -8, NAN, -INF, 1]
    )
    rising = [-NAN, -INF, -1, -0.0, 0.0, 1, INF, NAN]
    assert apply(Op.COMPARE, dtype, rising[:-1], rising[1:], direction="LT", type="TOTALORDER").all()


def test_reduce_precision_rounds_to_even_and_flushes():
    got = apply(
        Op.REDUCE_PRECISION, F32, [1 + 2**-11, 1 + 3 * 2**-11, 65520, -1e-5, NAN], exponent_bits=5, mantissa_bits=10
    )
    assert spelled(got) == spelled([1, 1 + 2**-9, INF, -0.0, NAN])


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_fma_rounds_once(dtype):
    rng, info = np.random.default_rng(0), dtype.finfo
    scales = 2.0 ** rng.choice([0, 0, info.minexp // 2, info.maxexp // 2 - 4], (2, 2000))
    x, y = (rng.normal(size=(2, 2000)) * scales).astype(dtype.numpy)
    z = (x * y * rng.choice([-1, 1e-9, 3, 0], 2000)).astype(dtype.numpy)
    for a, b, c, got in zip(x.tolist(), y.tolist(), z.tolist(), apply(Op.FMA, dtype, x, y, z)):
        exact = Fraction(a) * Fraction(b) + Fraction(c)
        errors = [abs(Fraction(float(v)) - exact) for v in (got, np.nextafter(got, INF), np.nextafter(got, -INF))]
        assert errors[0] == min(errors)
    assert spelled(apply(Op.FMA, dtype, [info.max, info.max, -0.0], [2, 2, 1], [-info.max, -INF, -0.0])) == spelled(
        [info.max, -INF, -0.0]
    )


@pytest.mark.parametrize(
    ("op", "exact"),
    [
        (Op.EXPONENTIAL_MINUS_ONE, mpmath.expm1),
        (Op.LOG_PLUS_ONE, mpmath.log1p),
        (Op.LOGISTIC, lambda z: 1 / (1 + mpmath.exp(-z))),
        (Op.RSQRT, lambda z: 1 / mpmath.sqrt(z)),
        (Op.CBRT, mpmath.cbrt),
        (Op.SIGN, mpmath.sign),
    ],
)
def test_complex_functions_are_accurate(op, exact):
    points = [1e-20 + 1e-20j, 0.3 - 0.2j, -2 + 5j, -700 + 1j, 30 - 4j]
    with mpmath.workdps(60):
        wanted = [complex(exact(mpmath.mpc(z))) for z in points]
    np.testing.assert_allclose(apply(op, C128, points), wanted, rtol=1e-15)


def test_complex_edges_follow_c99():
    got = apply(Op.DIVIDE, C128, [1, complex(INF, INF), 1 + 1j], [complex(-0.0, 0), 1, complex(INF, INF)])
    assert spelled(got) == spelled([complex(-INF, NAN), complex(INF, INF), 0])
    assert apply(Op.DIVIDE, C64, 3e38 + 3e38j, 3e38 + 3e38j) == 1
    assert apply(Op.SQRT, C64, [complex(-4, 0.0), complex(-4, -0.0)]).tolist() == [2j, -2j]
    assert spelled(apply(Op.COMPLEX, F32, -0.0, INF)) == spelled(complex(-0.0, INF))
