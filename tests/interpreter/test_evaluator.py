"""Ops with nested computations, and those that random programs do not compare with XLA."""

import numpy as np
import pytest
from support.observing import observed

from hlow.errors import UnsupportedError
from hlow.interpreter import evaluate, evaluate_node
from hlow.ir import Computation, Op, Shape, build, make
from hlow.ir.attributes import WindowAxis
from hlow.ir.dtypes import BF16, F32, S32, S64
from hlow.ir.host_calls import INITIAL_RNG_STATE
from hlow.runtime.host import Host


def value(node):
    return evaluate(Computation("main", [], node), [])


def s32(values):
    return build.constant(values, S32)


def binary(function, dtype=S32):
    return build.trace("binary", [Shape(dtype)] * 2, function)


def test_a_narrow_sum_does_not_stall():
    assert value(build.reduce(Op.ADD, build.full(Shape(BF16, [4096]), 1), [0])) == 4096


@pytest.mark.parametrize("length", [0, 5, 33, 1001])
def test_elements_meet_in_order(length):
    x, last = s32(np.arange(1, length + 1)), binary(lambda a, b: b)
    assert value(make(Op.REDUCE, x, s32(0), dimensions=[0], to_apply=last)) == length


@pytest.mark.parametrize("is_reverse", [False, True])
def test_cumulative_takes_the_initial_value_once(is_reverse):
    x, order = np.arange(22).reshape(2, 11), slice(None, None, -1 if is_reverse else 1)
    node = make(
        Op.CUMULATIVE, s32(x), s32(5), dimensions=[1], is_reverse=is_reverse, to_apply=binary(lambda a, b: a + b)
    )
    np.testing.assert_array_equal(value(node), 5 + x[:, order].cumsum(1)[:, order])


@pytest.mark.parametrize("size", [3, 64, 77])
def test_a_window_takes_each_of_its_elements_in_order(size):
    def compose(a, b, c, d):  # affine maps: associative, but not commutative
        return [a * c, b * c + d]

    scales, offsets = np.random.default_rng(0).integers(0, 50, (2, 3, 200)) | 1
    window = [WindowAxis(stride=2), WindowAxis(size, 3, 5, -2, window_dilation=2)]
    reducer = build.trace("compose", [Shape(S32)] * 4, compose)
    got = value(make(Op.REDUCE_WINDOW, s32(scales), s32(offsets), s32(1), s32(0), window=window, to_apply=reducer))[1]
    for (row, column), total in np.ndenumerate(got):
        places, wanted = range(3 * column - 5, 3 * column - 5 + 2 * size, 2), 0
        for at in (at for at in places if at >= 0):
            wanted = wanted * int(scales[2 * row, at]) + int(offsets[2 * row, at])
        assert (int(total) - wanted) % 2**32 == 0


def test_a_reducer_with_a_loop_runs_lane_by_lane():
    def gcd(a, b):
        return build.loop([a, b], lambda a, b: b.ne(0), lambda a, b: [b, a.apply(Op.REMAINDER, b)])[0]

    node = make(Op.REDUCE, s32([[12, 18, 30], [35, 14, 49]]), s32(0), dimensions=[1], to_apply=binary(gcd))
    assert value(node).tolist() == [6, 7]


def test_a_sort_by_no_order_is_still_a_permutation():
    x = np.random.default_rng(0).permutation(100)
    node = make(Op.SORT, s32(x), dimensions=[0], to_apply=binary(lambda a, b: ((a * 7 + b) & 4).eq(0)))
    assert sorted(value(node).tolist()) == list(range(100))


def test_top_k_is_stable_and_in_total_order():
    x = build.constant([-0.0, 1, np.nan, 0.0, 1], F32)
    assert value(make(Op.TOPK, x, k=5))[1].tolist() == [2, 1, 4, 3, 0]
    assert value(make(Op.TOPK, x, k=3, largest=False))[1].tolist() == [0, 3, 1]


def test_scatter_goes_in_order_and_drops_whole_windows():
    indices, updates = build.constant([0, 1, 3, -1, S64.max], S64), s32([[1, 2], [3, 4], [5, 6], [7, 8], [9, 9]])
    attrs = {"update_window_dims": [1], "inserted_window_dims": [], "scatter_dims_to_operand_dims": [0]}
    digits = binary(lambda old, new: old * 10 + new)
    node = make(Op.SCATTER, s32([0] * 4), indices, updates, index_vector_dim=1, to_apply=digits, **attrs)
    assert value(node).tolist() == [1, 23, 4, 0]


def test_scan_carries_its_state_backward():
    step = binary(lambda x, carry: [carry, carry * 10 + x])
    outputs, carry = value(
        make(Op.SCAN, s32([1, 2, 3]), s32(0), dimensions=[0], num_carries=1, is_reverse=True, to_apply=step)
    )
    assert (outputs.tolist(), carry) == ([32, 3, 0], 321)


def test_a_ragged_dot_pairs_each_group_with_its_matrix():
    x, y, sizes = np.arange(10).reshape(5, 2), np.arange(12).reshape(2, 2, 3), s32([1, 3])
    attrs = {"lhs_contracting_dims": [1], "rhs_contracting_dims": [1], "lhs_ragged_dims": [0], "rhs_group_dims": [0]}
    got = value(make(Op.RAGGED_DOT, s32(x), s32(y), sizes, shape=Shape(S32, (5, 3)), **attrs))
    np.testing.assert_array_equal(got, np.concatenate([x[:1] @ y[0], x[1:4] @ y[1], [[0, 0, 0]]]))
    attrs = {"lhs_contracting_dims": [0], "rhs_contracting_dims": [0], "lhs_ragged_dims": [0]}
    got = value(make(Op.RAGGED_DOT, s32(x), s32(x), sizes, shape=Shape(S32, (2, 2, 2)), **attrs))
    np.testing.assert_array_equal(got, [x[:1].T @ x[:1], x[1:4].T @ x[1:4]])


def test_the_random_counter_carries_and_belongs_to_its_host():
    node, host = make(Op.RNG_GET_AND_UPDATE_STATE, delta=2**63), Host()
    states = [evaluate_node(node, [], host).tolist() for _ in range(3)]
    assert states == [[INITIAL_RNG_STATE, 0], [INITIAL_RNG_STATE + 2**63, 0], [INITIAL_RNG_STATE, 1]]
    assert evaluate_node(node, []).tolist() == states[0]


def test_collectives_run_as_the_only_replica():
    x, add = s32([1, 2]), binary(lambda a, b: a + b)
    assert value(make(Op.ALL_REDUCE, x, replica_groups=((0,),), to_apply=add)).tolist() == [1, 2]
    assert value(make(Op.COLLECTIVE_PERMUTE, x, source_target_pairs=())).tolist() == [0, 0]
    with pytest.raises(UnsupportedError, match="all-reduce spans several devices"):
        value(make(Op.ALL_REDUCE, x, replica_groups=((0, 1),), to_apply=add))


def test_a_wrapper_sees_each_iteration():
    def main(x):
        return build.loop([x], lambda y: build.reduce(Op.ADD, y, [0]) < 8, lambda y: [y + y])

    seen = observed(build.trace("main", [Shape(S32, [2])], main), [np.int32([1, 1])])
    assert [found.tolist() for node, found in seen if node.op is Op.ADD] == [[2, 2], [4, 4]]
