import cmath
import math

import mpmath as mp
import numpy as np
import pytest
from support.lowering import as_memory, run_lowered

from hlow.ir import Op

inf, nan = math.inf, math.nan
TYPES = [np.complex64, np.complex128]
C99 = {
    Op.ACOS: "acos",
    Op.ACOSH: "acosh",
    Op.ASIN: "asin",
    Op.ASINH: "asinh",
    Op.ATANH: "atanh",
    Op.COSH: "cosh",
    Op.COSINE: "cos",
    Op.EXPONENTIAL: "exp",
    Op.LOG: "log",
    Op.SINE: "sin",
    Op.SINH: "sinh",
    Op.SQRT: "sqrt",
    Op.TAN: "tan",
    Op.TANH: "tanh",
}
EXACT = {op: getattr(mp, name) for op, name in C99.items()} | {
    Op.CBRT: mp.cbrt,
    Op.EXPONENTIAL_MINUS_ONE: mp.expm1,
    Op.LOG_PLUS_ONE: mp.log1p,
    Op.LOGISTIC: lambda z: 1 / (1 + mp.exp(-z)),
    Op.RSQRT: lambda z: 1 / mp.sqrt(z),
    Op.SIGN: mp.sign,
}


def run(op, *operands):
    return run_lowered(lambda z, *others: z.apply(op, *others), *operands)[0]


def grid(parts, dtype):
    return np.array([complex(x, y) for x in parts for y in parts], dtype)


def assert_near(got, exact, ulps):
    """To within some ULPs of each result's size, wherever that is in range."""
    info = np.finfo(got.dtype)
    for value, wanted in zip(got.tolist(), exact, strict=True):
        if abs(wanted) < float(info.max):
            assert abs(value - wanted) <= ulps * (abs(wanted) * float(info.eps) + float(info.smallest_subnormal))


def extremes(dtype):
    info = np.finfo(dtype)
    return [3 * info.smallest_subnormal, -1e-20, 0.3, -1, -2.5, 1e19, 0.9 * info.max]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("op", EXACT)
def test_accuracy(op, dtype):
    sizes = extremes(dtype) if op in (Op.LOG, Op.SQRT, Op.RSQRT, Op.SIGN, Op.CBRT) or op.text[0] == "a" else [1e-9]
    z = grid([*sizes, 1, -0.7, 1.9, -30, 89], dtype)
    with mp.workdps(60 if len(sizes) == 1 else 700):
        assert_near(run(op, z), [EXACT[op](mp.mpc(v)) for v in z.tolist()], 3)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("op", C99)
def test_cuts_and_infinities_are_c99s(op, dtype):
    z = grid([0.0, -0.0, 0.5, -0.5, 2, -2, inf, -inf, nan], dtype)
    for point, got in zip(z.tolist(), as_memory(run(op, z))):
        try:
            want = getattr(cmath, C99[op])(point)
        except ValueError:  # Python raises where C signals
            continue
        want = np.array([want.real, want.imag])
        if not cmath.isfinite(point) and op in (Op.TAN, Op.TANH, Op.ACOSH) and 0 in (point.real, point.imag):
            continue  # C has since corrected these, and not every Python has
        np.testing.assert_allclose(abs(got), abs(want), rtol=1e-6, err_msg=str(point))
        if not cmath.isnan(point) and not np.isnan(want).any() and not np.isinf(as_memory(np.array(point))).all():
            assert (np.signbit(got) == np.signbit(want)).all(), point


@pytest.mark.parametrize("dtype", TYPES)
def test_log_is_accurate_near_the_unit_circle(dtype):
    z = np.exp(1j * np.linspace(0.01, 3, 40)).astype(dtype)
    with mp.workdps(60):
        for op, argument in (Op.LOG, z), (Op.LOG_PLUS_ONE, z - 1):
            assert_near(run(op, argument).real, [EXACT[op](mp.mpc(v)).real for v in argument.tolist()], 3)


@pytest.mark.parametrize("dtype", TYPES)
def test_divide_and_abs_do_not_overflow_on_the_way(dtype):
    z, w = (x.ravel() for x in np.meshgrid(*[grid(extremes(dtype)[::2], dtype)] * 2))
    assert_near(run(Op.DIVIDE, z, w), [mp.mpc(a) / mp.mpc(b) for a, b in zip(z.tolist(), w.tolist())], 3)
    assert_near(run(Op.ABS, z), [abs(mp.mpc(a)) for a in z.tolist()], 2)


@pytest.mark.parametrize("op", [Op.EXPONENTIAL, Op.SINH, Op.COSH])
def test_a_tiny_sine_brings_a_huge_exponential_back(op):
    z = np.complex64([100 + 1e-20j, 185 + 1e-44j])
    assert_near(run(op, z).imag, [EXACT[op](mp.mpc(v)).imag for v in z.tolist()], 3)


@pytest.mark.parametrize(
    ("op", "z", "w", "want"),
    [
        (Op.DIVIDE, 1 - 2j, 0, (inf, -inf)),
        (Op.DIVIDE, 1 - 2j, complex(-0.0, 0), (-inf, inf)),
        (Op.DIVIDE, complex(inf, inf), 1, (inf, inf)),
        (Op.DIVIDE, complex(inf, nan), 1 + 1j, (inf, -inf)),
        (Op.DIVIDE, 1 + 1j, complex(inf, inf), (0, 0)),
        (Op.DIVIDE, complex(inf, inf), complex(inf, inf), (nan, nan)),
        (Op.DIVIDE, 3e38 + 3e38j, complex(inf, inf), (0, 0)),
        (Op.DIVIDE, complex(nan, 1), complex(inf, 0), (nan, nan)),
        (Op.DIVIDE, 0, 0, (nan, nan)),
        (Op.DIVIDE, complex(2**100, 2**-100), 1, (2**100, 2**-100)),
        (Op.POWER, 0, 2 + 1j, (0, 0)),
        (Op.POWER, 0, 0, (1, 0)),
        (Op.POWER, complex(nan, nan), 0, (1, 0)),
        (Op.POWER, 1, complex(inf, nan), (1, 0)),
        (Op.POWER, inf, 2, (inf, 0)),
        (Op.POWER, 3 + 2j, 5, (-597, 122)),
    ],
)
def test_edges_of_two_arguments(op, z, w, want):
    np.testing.assert_array_equal(as_memory(run(op, np.complex64([z]), np.complex64([w])))[0], want)


def test_atan2_agrees_with_the_real_one():
    y, x = np.float32([1, -2, 3e30, 1e-30]), np.float32([2, -1, 1e30, -1e-30])
    np.testing.assert_allclose(run(Op.ATAN2, np.complex64(y), np.complex64(x)), np.arctan2(y, x), atol=5e-7)
