import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hlow.analysis.accesses import fresh_index
from hlow.indexing import Var, delinearize, linearize, maps

VARIABLES = [Var(0, 5), Var(0, 7), Var(-3, 4)]
GRID = dict(zip(VARIABLES, np.array(list(itertools.product(*(range(v.low, v.high + 1) for v in VARIABLES)))).T))


def operations(inner):
    """Each expression is a pair: the simplified index, and its true value at every point of the grid."""
    numbers, divisors = st.integers(-12, 12), st.sampled_from([1, 2, 3, 4, 6, 8, 12, 48])
    return st.one_of(
        st.builds(lambda x, y: (x[0] + y[0], x[1] + y[1]), inner, inner),
        st.builds(lambda x, n: (x[0] + n, x[1] + n), inner, numbers),
        st.builds(lambda x, n: (x[0] * n, x[1] * n), inner, numbers),
        st.builds(lambda x, n: (x[0] // n, x[1] // n), inner, divisors),
        st.builds(lambda x, n: (x[0] % n, x[1] % n), inner, divisors),
        st.builds(lambda x, a, n: (x[0].clamp(a, a + n), np.clip(x[1], a, a + n)), inner, numbers, divisors),
        st.builds(lambda x, y, n: (linearize([x[0], y[0] % n], [9, n]), x[1] * n + y[1] % n), inner, inner, divisors),
    )


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.recursive(st.sampled_from([(v.index, GRID[v]) for v in VARIABLES]), operations, max_leaves=8))
def test_simplifying_keeps_the_value_and_bounds_it(expression):
    index, values = expression
    np.testing.assert_array_equal(index.evaluate(GRID), values)
    assert index.low <= values.min() and values.max() <= index.high


def test_an_offset_survives_a_round_trip_through_any_shape():
    (offset,) = fresh_index([360])
    for dims in [(360,), (6, 60), (2, 3, 4, 15), (1, 360, 1), (5, 1, 8, 9)]:
        assert linearize(delinearize(offset, dims), dims) == offset


def test_lanes_stay_linear_through_a_reshape():
    trip, lane = fresh_index([64, 8])
    _, column = maps.reshaped((trip * 8 + lane,), (512,), (16, 32))
    assert column.stride(lane.only_atom) == 1
    assert column.stride(trip.only_atom) is None


def test_a_clamp_goes_once_the_range_proves_it():
    (i,) = fresh_index([10])
    assert (i + 1).clamp(0, 10) == i + 1
    assert (i + 2).clamp(0, 10).high == 10
    assert (i + 20).clamp(0, 10).terms == {}
