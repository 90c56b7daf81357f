import numpy as np
import pytest
from support.collectives import reducer

import hlow
from hlow.ir import Op
from hlow.passes.sharding.collective_layouts import hoist_transposes

ADD = reducer("add", np.float32)
DOT = """d = f32[4,6,8] dot(f32[4,6,3] parameter(0), f32[3,8] parameter(1)),
    lhs_contracting_dims={2}, rhs_contracting_dims={0}"""


@pytest.mark.parametrize(
    ("text", "of_sum", "moves"),
    [
        (f"s = all-reduce(d), {ADD}", lambda total, i: total, True),
        (f"r = all-reduce(d), {ADD}  s = bf16[4,6,8] convert(r)", lambda total, i: total, True),
        (f"s = f32[4,3,8] reduce-scatter(d), dimensions={{1}}, {ADD}", lambda x, i: np.split(x, 2, 1)[i], True),
        (f"s = all-reduce(negate(d)), {ADD}", lambda total, i: -total, False),
    ],
)
def test_a_transpose_moves_ahead_of_a_sum_of_dots(text, of_sum, moves):
    module = hlow.parse(f"{DOT}  {text}  y = transpose(s), dimensions={{1,2,0}}")
    (transpose,) = (node for node in hoist_transposes(module.entry).nodes if node.op is Op.TRANSPOSE)
    assert (transpose.operands[0].op is Op.DOT) == moves
    numbers = np.random.default_rng(0)
    arguments = [[numbers.integers(4, size=dims).astype(np.float32) for dims in [(4, 6, 3), (3, 8)]] for _ in range(2)]
    total = sum(a @ b for a, b in arguments)
    for i, (y,) in enumerate(hlow.compile(module, replicas=2).run_replicas(arguments)):
        np.testing.assert_array_equal(y, of_sum(total, i).transpose(1, 2, 0))


def test_a_sum_that_is_needed_as_it_is_stays_one_sum():
    entry = hlow.parse(
        f"{DOT}  s = all-reduce(d), {ADD}  y = transpose(s), dimensions={{1,2,0}}  t = tuple(y, s)"
    ).entry
    assert hoist_transposes(entry) is entry
