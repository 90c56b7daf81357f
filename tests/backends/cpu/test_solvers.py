"""Each way of doing a Cholesky, an LU or a triangular solve, against the interpreter's SciPy."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support.fences import Fenced
from support.guarded import run_both_ways
from support.lowering import traced
from support.matrices import assert_close, dominant, normal, positive_definite, run_traced

from hlow.backends.gpu.passes.expanders import GPU_EXPANDERS
from hlow.interpreter import evaluate
from hlow.ir import Op, build, library_calls, make
from hlow.passes.expanders import expand

SQUARES = [
    (np.float64, (1, 1)),
    (np.float64, (3, 3)),  # in registers
    (np.float32, (7, 7)),  # in scalar loops
    (np.float32, (3, 7, 3, 3)),  # across lanes, the last group short
    (np.float64, (6, 9, 9)),
    (np.float32, (2, 37, 37)),  # in tiles, or by LAPACK
    (np.float64, (64, 64)),
    (np.complex64, (3, 5, 5)),
    (np.complex128, (4, 4)),  # by LAPACK
]


def check(function, *arrays):
    got, want = (run_traced(function, *arrays, device=device) for device in ("cpu", "interpreter"))
    assert_close(got, want)
    assert_close(
        evaluate(expand(traced(lambda *xs: build.tuple_of(function(*xs)), *arrays), GPU_EXPANDERS), arrays), want
    )
    return got


@pytest.mark.parametrize(("dtype", "dims"), SQUARES)
def test_cholesky_reads_one_triangle(dtype, dims):
    a = positive_definite(dtype, *dims)
    below = np.tri(dims[-1], dtype=bool)
    lower, upper = check(
        lambda x, y: [make(Op.CHOLESKY, x, lower=True), make(Op.CHOLESKY, y, lower=False)],
        np.where(below, a, np.nan),
        np.where(below.T, a, np.nan),
    )
    assert_close([lower, upper], [np.linalg.cholesky(a), np.linalg.cholesky(a, upper=True)])


@pytest.mark.parametrize("dims", [(2, 3, 3), (9, 5, 5), (2, 37, 37)])
def test_cholesky_names_the_first_bad_pivot(dims):
    a = positive_definite(np.float32, *dims)
    a[1, -2, -2] = -1
    factor, info = check(lambda x: [make(Op.CHOLESKY, x, lower=True), library_calls.call("cholesky", x)[1]], a)
    assert np.isnan(factor[1]).all()
    assert np.isfinite(factor[0]).all()
    assert info[:2].tolist() == [0, dims[-1] - 1]


@pytest.mark.parametrize(("dtype", "dims"), [*SQUARES, (np.float64, (4, 2)), (np.float32, (5, 3, 6))])
def test_lu_pivots_as_lapack_does(dtype, dims):
    check(lambda x: library_calls.call("lu", x), normal(dtype, *dims))


@pytest.mark.parametrize(("dtype", "n"), [(np.float32, 203), (np.float64, 200)])
def test_threads_share_a_large_lu_and_change_no_bit(dtype, n):
    def lu(x):
        return library_calls.call("lu", x)

    a = normal(dtype, n, n)
    program = Fenced(traced(lambda x: build.tuple_of(lu(x)), a), threads=3)
    factors, pivots, info = results = run_both_ways(program, [a])
    np.testing.assert_equal(list(results), list(run_traced(lu, a, threads=1)))
    for i, pivot in enumerate(pivots - 1):
        a[[i, pivot]] = a[[pivot, i]]
    lower = np.tril(factors, -1) + np.eye(n)
    assert (info, abs(lower).max()) == (0, 1)
    assert_close([a], [lower @ np.triu(factors)])
    a[:, 70] = np.nan
    assert run_both_ways(program, [a])[1].max() <= n


@pytest.mark.parametrize("dims", [(3, 3), (6, 6), (5, 4, 4), (2, 41, 41)])
def test_lu_goes_on_past_a_zero_pivot(dims):
    a = normal(np.float64, *dims)
    a[..., 1] = 0
    factors, _, info = check(lambda x: library_calls.call("lu", x), a)
    assert np.isfinite(factors).all()
    assert (info == 2).all()


@pytest.mark.parametrize(
    ("dtype", "batch", "n", "count"),
    [
        (np.float64, (), 3, 6),
        (np.float32, (), 21, 1),
        (np.float32, (2,), 14, 37),
        (np.float32, (11,), 4, 2),
        (np.complex128, (2,), 5, 3),
        (np.complex64, (), 5, 3),
    ],
)
def test_every_form_of_triangular_solve(dtype, batch, n, count):
    forms = list(itertools.product([True, False], [True, False], ["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"]))

    def solve(a, tall, wide):
        return [
            make(
                Op.TRIANGULAR_SOLVE,
                a,
                tall if left else wide,
                left_side=left,
                lower=lower,
                transpose_a=how,
                unit_diagonal=i % 4 == 1,
            )
            for i, (left, lower, how) in enumerate(forms)
        ]

    check(solve, dominant(dtype, *batch, n, n), normal(dtype, *batch, n, count), normal(dtype, *batch, count, n))


def test_a_large_solve_with_a_transposed_triangle():
    def solve(a, b):
        return [
            make(Op.TRIANGULAR_SOLVE, a, b, left_side=True, transpose_a="TRANSPOSE"),
            make(Op.TRIANGULAR_SOLVE, a, b),
        ]

    check(solve, dominant(np.float32, 130, 130), normal(np.float32, 130, 130))


@pytest.mark.parametrize("device", ["interpreter", "cpu"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_narrow_floats(dtype, device):
    def solve(a, b):
        factor = make(Op.CHOLESKY, a, lower=True)
        return [factor, make(Op.TRIANGULAR_SOLVE, factor, b, left_side=True, lower=True)]

    factor, x = run_traced(solve, np.array([[4, 2], [2, 5]], dtype), np.array([[2], [7]], dtype), device=device)
    assert factor.dtype == x.dtype == dtype
    assert (factor.tolist(), x.tolist()) == ([[2, 0], [1, 2]], [[1], [3]])


@pytest.mark.parametrize("device", ["interpreter", "cpu"])
@pytest.mark.parametrize("dims", [(0, 0), (0, 3, 3)])
def test_empty_matrices(dims, device):
    a = np.zeros(dims, np.float32)
    results = run_traced(lambda x: [make(Op.CHOLESKY, x), make(Op.TRIANGULAR_SOLVE, x, x)], a, device=device)
    assert [x.shape for x in results] == [dims, dims]


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_an_infinite_pivot_divides_to_zero(dtype):
    a = dominant(dtype, 5, 3, 3)
    a[1, 0, 0] = np.inf
    want = a[1].copy()
    want[1:, 0] = 0
    want[2, 1] /= want[1, 1]
    want[2, 2] -= want[2, 1] * want[1, 2]
    factors, *_ = run_traced(lambda x: build.tuple_of(library_calls.call("lu", x)), a)
    assert_close([factors[1]], [want])
