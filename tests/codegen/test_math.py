"""The math functions: their error against mpmath, and their special values against the interpreter."""

import mpmath as mp
import numpy as np
import pytest
from support.lanes import assert_identical, compiled, edge_values, emit_map, mapped, needs_x86, operands, samples
from support.ulps import EXACT, arguments, ulp_errors

from hlow.codegen.elementwise import apply
from hlow.interpreter import evaluate_node
from hlow.ir import DType, Op, Shape, build, make
from hlow.ir.dtypes import BF16, F16, F32, F64
from hlow.llvm.processors import host_target

BOUND = 3
ANGULAR = [Op.SINE, Op.COSINE, Op.TAN]
each_type = pytest.mark.parametrize("dtype", [F32, F64], ids=str)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def interpreted(op, *arrays):
    parameters = [build.parameter(i, Shape(DType.of(x.dtype), x.shape)) for i, x in enumerate(arrays)]
    return evaluate_node(make(op, *parameters), arrays)


def assert_accurate(op, results, *arrays):
    errors = ulp_errors(op, results, *arrays)
    assert errors.max() <= BOUND, f"{op}{[x[errors.argmax()] for x in arrays]} is {errors.max()} ULP off"


def assert_near(actual, expected, *inputs, steps=BOUND, what=""):
    """Zeros, infinities and NaN are as expected, and anything else is within a few floats of it."""
    apart = abs(actual.view(f"i{actual.itemsize}").astype(np.int64) - expected.view(f"i{actual.itemsize}"))
    is_near = np.isfinite(expected) & (expected != 0) & (apart >= 0) & (apart <= steps)
    assert_identical(np.where(is_near, expected, actual), expected, *inputs, what=what)


@each_type
@pytest.mark.parametrize("op", EXACT, ids=str)
def test_error_and_special_values(op, dtype):
    run = compiled(lambda *xs: [apply(op, *xs)], [dtype] * op.row.arity, lanes=7)
    arrays = arguments(op, dtype, 1000)
    assert_accurate(op, run(*arrays)[0], *arrays)
    edges = [x.ravel() for x in np.meshgrid(*[edge_values(dtype)] * op.row.arity)]
    assert_near(run(*edges)[0], np.power(*edges) if op is Op.POWER else interpreted(op, *edges), *edges)


@needs_x86
@each_type
@pytest.mark.parametrize("op", EXACT, ids=str)
def test_error_without_fused_multiply_add(op, dtype):
    arrays = arguments(op, dtype, 400)
    assert_accurate(op, mapped(lambda *xs: [apply(op, *xs)], *arrays, lanes=1, cpu="x86-64")[0], *arrays)


@each_type
def test_angles_nearest_to_whole_quarter_turns(dtype):
    with mp.workprec(200):
        turns = [float(n * mp.pi / 2) for n in [*range(1, 60), *np.geomspace(60, 2.0**50, 200).astype(int).tolist()]]
    hardest = (
        [16367173 * 2.0**72, 252.89820861816406] if dtype is F32 else [6381956970095103 * 2.0**797, 45.553093477052]
    )
    x = np.array([*turns, *hardest, *(2.0 ** np.arange(dtype.finfo.maxexp) * -1.37)], dtype.numpy)
    results = mapped(lambda v: [apply(op, v) for op in ANGULAR], x)
    for op, result in zip(ANGULAR, results):
        assert_accurate(op, result, x)


def test_sine_and_cosine_share_their_reduction():
    text, _ = emit_map(host_target(), lambda v: [apply(op, v) for op in ANGULAR], [F32], 8)
    assert text.count("call void @hlow_huge_angles") == 1


@each_type
def test_constant_exponents(dtype):
    exponents = [0, 1, 2, 3, 4, 5, 6, -1, -2, -3, 0.5, -0.5, 1.5, -1.5, 1.7, -31.9, 32, 301.5, 2.0**60, np.inf, np.nan]
    run = compiled(lambda v: [apply(Op.POWER, v, v.kernel.constant(y, dtype)) for y in exponents], [dtype], lanes=2)
    edges, x = edge_values(dtype), arguments(Op.POWER, dtype, 200)[0]
    for y, at_edges, results in zip(exponents, run(edges), run(x)):
        assert_near(at_edges, interpreted(Op.POWER, edges, np.full_like(edges, y)), edges, what=y)
        if abs(y) < 1000:
            assert_accurate(Op.POWER, results, x, np.full_like(x, y))


@each_type
def test_results_that_people_expect_to_be_exact(dtype):
    def of(op, *arrays):
        return mapped(lambda *xs: [apply(op, *xs)], *[np.array(x, dtype.numpy) for x in arrays])[0].tolist()

    assert of(Op.EXPONENTIAL, [0]) == of(Op.COSINE, [0]) == of(Op.TANH, [30]) == of(Op.ERF, [7]) == [1]
    assert of(Op.LOG, [1]) == [0]
    assert of(Op.LOGISTIC, [0, 50]) == [0.5, 1]
    assert of(Op.CBRT, np.arange(-200, 200) ** 3) == list(range(-200, 200))
    assert of(Op.POWER, [2] * 200, range(-100, 100)) == [2.0**n for n in range(-100, 100)]
    assert of(Op.POWER, [10] * 8 + [-3] * 8, [*range(8)] * 2) == [x**n for x in (10, -3) for n in range(8)]


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("op", EXACT, ids=str)
def test_narrow_floats_are_at_most_one_step_off(op, dtype):
    arrays = [samples(dtype)] if op.row.arity == 1 else operands(dtype, 2)
    assert_near(mapped(lambda *xs: [apply(op, *xs)], *arrays)[0], interpreted(op, *arrays), *arrays, steps=1)
