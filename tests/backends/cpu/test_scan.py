import numpy as np
import pytest
from support.lanes import samples
from support.lines import check_exactly, drawn, on_cpu

from hlow.ir import Op, Shape, build, make
from hlow.ir.dtypes import BF16, F64, PRED, S8, U32

SHAPES = [((1,), 0), ((5, 3), 1), ((3, 77), 1), ((2, 9001), 1), ((9, 2), 0), ((2, 5, 3, 7), 1), ((600, 531), 0)]


def running(op, axis):
    def function(x):
        start = build.constant(build.identity_of(op, x.dtype), x.dtype)
        return make(Op.CUMULATIVE, x, start, dimensions=(axis,), to_apply=build.combiner(op, x.dtype))

    return function


@pytest.mark.parametrize("is_reverse", [False, True])
@pytest.mark.parametrize(("dims", "axis"), [*SHAPES, ((2**20 + 13,), 0)], ids=str)
def test_a_combiner_of_pairs_that_does_not_commute(dims, axis, is_reverse):
    """Composing maps of the form a x + b, from a start that is not the identity."""
    compose = build.trace("compose", [Shape(U32)] * 4, lambda a, b, c, d: [a * c, b * c + d])

    def function(a, b):
        starts = build.constant(3, U32), build.constant(5, U32)
        return make(Op.CUMULATIVE, a | 1, b, *starts, dimensions=(axis,), is_reverse=is_reverse, to_apply=compose)

    check_exactly(function, drawn(samples(U32), *dims), drawn(samples(U32), *dims, seed=1))


@pytest.mark.parametrize(
    ("op", "dtype"), [(Op.MAXIMUM, F64), (Op.MINIMUM, BF16), (Op.XOR, PRED), (Op.ADD, S8)], ids=str
)
@pytest.mark.parametrize("axis", [0, 1])
def test_types(op, dtype, axis):
    check_exactly(running(op, axis), drawn(samples(dtype), 19, 37))


@pytest.mark.parametrize("axis", [0, 1])
def test_narrow_sums_are_kept_in_f32(axis):
    check_exactly(running(Op.ADD, axis), np.ones((700, 700), BF16.numpy))


@pytest.mark.parametrize("dims", [(3_000_000,), (500_000,), (200_000, 3)], ids=str)
def test_long_sums_are_accurate_rising_and_alike_on_any_threads(dims):
    x = np.random.default_rng(0).random(dims, np.float32)
    (alone,), (shared,) = (on_cpu(running(Op.ADD, 0), x, threads=threads) for threads in (1, 3))
    np.testing.assert_array_equal(alone, shared)
    np.testing.assert_allclose(alone, np.cumsum(x, 0, np.float64), rtol=2e-6)
    assert (np.diff(alone, axis=0) >= 0).all()
