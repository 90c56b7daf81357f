import math

import ml_dtypes
import mpmath as mp
import numpy as np
import pytest
from support.lowering import nodes_of, run_lowered, traced

from hlow.decompositions.chlo import DECOMPOSITIONS
from hlow.errors import ShapeError
from hlow.ir.ops import BY_TEXT

inf, nan = math.inf, math.nan


def run(name, *operands):
    return run_lowered(DECOMPOSITIONS.get(name) or (lambda x: x.apply(BY_TEXT[name])), *operands)[0]


def assert_same(got, want):
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def sampled(low, high, dtype):
    """Points evenly over a range, and points ever closer to each of its ends."""
    share = np.concatenate([np.random.default_rng(0).random(50), 0.37 ** np.arange(1, 40, 3)])
    points = np.concatenate([low + (high - low) * share, high - (high - low) * share[50:]]).astype(dtype)
    return points[(points > low) & (points < high)]


ACCURACY = [
    ("asin", mp.asin, -1, 1, 2),
    ("acos", mp.acos, -1, 1, 2),
    ("atan", mp.atan, -9, 9, 2),
    ("atanh", mp.atanh, -1, 1, 2),
    ("atanh", mp.atanh, 0, 0.6, 2),
    ("asinh", mp.asinh, 0, 4, 2),
    ("asinh", mp.asinh, -3e38, 0, 2),
    ("acosh", mp.acosh, 1, 4, 2),
    ("acosh", mp.acosh, 1, 3e38, 2),
    ("sinh", mp.sinh, 0, 4, 2),
    ("sinh", mp.sinh, -89.41, 0, 2),
    ("cosh", mp.cosh, -4, 89.41, 2),
    ("erfc", mp.erfc, -3, 3, 3),
    ("erfc", mp.erfc, 3, 27.4, 3),
    ("erf_inv", mp.erfinv, -1, 1, 4),
    ("lgamma", mp.loggamma, 0, 1, 3),
    ("lgamma", mp.loggamma, 1, 2, 3),
    ("lgamma", mp.loggamma, 2, 9, 3),
    ("lgamma", mp.loggamma, 9, 1e30, 3),
    ("lgamma", lambda x: mp.loggamma(x).real, -1, 0, 3),
    ("lgamma", lambda x: mp.loggamma(x).real, -31, -30, 3),
    ("digamma", mp.digamma, 0, 1.4616321449683622, 3),
    ("digamma", mp.digamma, 1.5, 9, 3),
    ("digamma", mp.digamma, 9, 1e30, 3),
    ("digamma", mp.digamma, -0.3, 0, 4),
    ("digamma", mp.digamma, -7.4, -7, 4),
    ("bessel_i1e", lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), -12, 0, 3),
    ("bessel_i1e", lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), 8, 1e6, 3),
]


def ulps(got, exact):
    return np.max([float(abs(g - e) / float(np.spacing(got.dtype.type(abs(e))))) for g, e in zip(got.tolist(), exact)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "exact", "low", "high", "bound"), ACCURACY)
def test_accuracy(name, exact, low, high, bound, dtype):
    x = sampled(low, high, dtype)
    with mp.workdps(40):
        assert ulps(run(name, x), [exact(mp.mpf(v)) for v in x.tolist()]) <= bound


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "first", "low", "high"),
    [
        ("zeta", 1.25, 0, 50),
        ("zeta", 7, 0.01, 50),
        ("zeta", 4, -23, -22),
        ("polygamma", 1, 0, 9),
        ("polygamma", 2, -14, -13.6),
    ],
)
def test_accuracy_of_two_arguments(name, first, low, high, dtype):
    x = sampled(low, high, dtype)[::3]
    with mp.workdps(40):
        exact = [getattr(mp, name)(first, mp.mpf(v)).real for v in x.tolist()]
        assert ulps(run(name, np.full_like(x, first), x), exact) <= 6


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [9, 13, 14, 22, 23, 30, 35, 60, 171, 200, 1000])
def test_polygamma_is_right_where_its_factors_are_out_of_range(n, dtype):
    x = np.array([-200.5, -30.5, -7.25, -0.75, 0.125, 3, 10, 25, 100, 370, 1e3, 1e4, 1e9], dtype)
    # At a negative half, an odd power's terms cancel but for those beyond.
    mirrored = [1 - v if v < 0 and v % 1 == 0.5 and n % 2 == 0 else v for v in x.tolist()]
    with mp.workdps(40), np.errstate(over="ignore"):
        exact = np.array([float(mp.polygamma(n, v).real) for v in mirrored]).astype(dtype)
    info = np.finfo(dtype)
    got = run("polygamma", np.full_like(x, n), x)
    np.testing.assert_allclose(got, exact, rtol=n * math.log(n) * info.eps, atol=info.tiny)


EDGES = {
    "asin": [(0, 0), (-0.0, -0.0), (1.5, nan), (-inf, nan)],
    "acos": [(1, 0), (-1.5, nan), (inf, nan)],
    "asinh": [(-0.0, -0.0), (inf, inf), (-inf, -inf)],
    "acosh": [(1, 0), (0.5, nan), (-1e30, nan), (inf, inf)],
    "atanh": [(-0.0, -0.0), (1, inf), (-1, -inf), (1.5, nan), (1e30, nan), (inf, nan)],
    "sinh": [(-0.0, -0.0), (-800, -inf), (inf, inf)],
    "cosh": [(0, 1), (-inf, inf)],
    "erfc": [(0, 1), (inf, 0), (30, 0), (-inf, 2)],
    "erf_inv": [(-0.0, -0.0), (1, inf), (-1, -inf), (1.5, nan), (inf, nan)],
    "lgamma": [(2, 0), (0, inf), (-0.0, inf), (-3, inf), (-1e30, inf), (inf, inf), (-inf, inf)],
    "digamma": [(0, nan), (-3, nan), (inf, inf), (-inf, nan)],
    "bessel_i1e": [(-0.0, -0.0), (inf, 0), (-inf, -0.0)],
}


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("name", EDGES)
def test_edges(name, dtype):
    x, want = zip(*EDGES[name], (nan, nan))
    assert_same(run(name, np.array(x, dtype)), want)


def test_lgamma_of_one_is_positive_zero():
    assert_same(run("lgamma", np.float32([1])), [0])


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("zeta", [(1, 2, inf), (0.5, 2, nan), (2, -3, inf), (3, -3, nan), (2.5, -0.5, nan), (1e9, 1, 1), (2, inf, 0)]),
        ("polygamma", [(-1, 2, nan), (1.5, 2, nan), (0, 0, nan), (1, 0, inf), (1, nan, nan), (nan, 1, nan)]),
    ],
)
def test_edges_of_two_arguments(name, rows):
    first, second, want = np.array(rows, np.float32).T
    assert_same(run(name, first, second), want)


def test_narrow_floats_round_once():
    x = np.linspace(0.1, 9, 50).astype(np.float16)
    assert_same(run("lgamma", x), run("lgamma", x.astype(np.float32)).astype(np.float16))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_next_after(dtype):
    info = ml_dtypes.finfo(dtype)
    sizes = np.array([0, info.smallest_subnormal, info.tiny, 1, 1.5, info.max, inf, nan], dtype)
    x, y = np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2)
    with np.errstate(all="ignore"):
        want = np.where(x == y, y, np.nextafter(x, y))
    assert_same(run("next_after", x, y), want)


@pytest.mark.parametrize("name", ["float4_e2m1fn", "float6_e3m2fn", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_next_after_visits_every_narrow_float(name):
    dtype = getattr(ml_dtypes, name)
    every = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype).astype(np.float64)
    ladder = np.unique(every[~np.isnan(every)]).astype(dtype)
    for start, end, want in (ladder[:-1], ladder[-1], ladder[1:]), (ladder[1:], ladder[0], ladder[:-1]):
        np.testing.assert_array_equal(run("next_after", start, np.full_like(start, end)), want)


def test_infinity_tests():
    x = np.float16([inf, -inf, nan, 1])
    assert [run(f"is_{kind}inf", x).tolist() for kind in ("", "pos_", "neg_")] == [
        [True, True, False, False],
        [True, False, False, False],
        [False, True, False, False],
    ]
    assert not run("is_inf", np.array([nan, 6], ml_dtypes.float8_e4m3fn)).any()


def test_complex_decompositions():
    z = np.complex64([3 + 2j, 3e38 + 3e38j, -0.5 + 4j])
    np.testing.assert_array_equal(run("square", z), [5 + 12j, complex(0, inf), -15.75 - 4j])
    np.testing.assert_array_equal(run("conj", z), z.conj())
    np.testing.assert_allclose(run("atan", z), np.arctan(z), rtol=3e-7)
    kernel = run("_asin_acos_kernel", z)
    np.testing.assert_allclose(np.arctan2(z.real, kernel.real) + 1j * kernel.imag, np.arcsin(z), rtol=3e-7)


def test_decompositions_use_only_ops_that_hlo_has():
    for name, decomposition in DECOMPOSITIONS.items():
        operands = [np.float32([1])] * (2 if name in ("zeta", "polygamma", "next_after") else 1)
        assert not any(node.op.row.own for node in nodes_of(traced(decomposition, *operands))), name


def test_integers_are_refused():
    with pytest.raises(ShapeError, match=r"floating-point elements, not s32\[1\]"):
        run("lgamma", np.int32([1]))
