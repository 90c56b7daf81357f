"""Large windows over several axes are reduced an axis at a time."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.pipeline import check_on_cpu, cpu_code

import hlow
from hlow.ir import Op


@pytest.mark.parametrize(
    ("op", "initial", "dtype", "size", "passes"),
    [
        (lax.add, 0, jnp.float32, 7, 2),
        (lax.add, 0, jnp.bfloat16, 7, 2),  # whose partial sums would not be exact
        (lax.max, 150, jnp.int32, 7, 2),
        (lax.min, np.inf, jnp.float32, 7, 2),
        (lax.add, 1, jnp.int32, 7, 1),
        (lax.add, 0, jnp.float32, 2, 1),
    ],
)
def test_a_window_is_separated_where_that_is_cheaper_and_the_same(op, initial, dtype, size, passes):
    def pool(x):
        start, padding = np.array(initial, dtype), [(3, 2), (0, 0), (-1, 4)]
        return lax.reduce_window(x, start, op, (size, 1, size), (1, 1, 1), padding, (1, 1, 2), (2, 1, 1))

    x = np.random.default_rng(0).integers(0, 200, (20, 3, 17)).astype(dtype)
    module = hlow.lower(pool, x)
    nodes = [node for each in cpu_code(module).fused.call_graph() for node in each.nodes]
    assert sum(node.op is Op.REDUCE_WINDOW for node in nodes) == passes
    check_on_cpu(module, [x])
