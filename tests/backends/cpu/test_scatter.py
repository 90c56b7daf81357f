import jax.numpy as jnp
import numpy as np
import pytest
from support.lines import strategy_names
from support.pipeline import normalised
from support.targets import for_each_target

import hlow

ROWS = 37


def in_order(table, indices, updates):
    table = table.copy()
    inside = (indices >= 0) & (indices < ROWS)
    np.add.at(table, indices[inside], updates[inside])
    return table


def scatter_add(table, indices, updates):
    return table.at[indices].add(updates, mode="drop", wrap_negative_indices=False)


@pytest.mark.parametrize("index_type", [np.int8, np.int32, np.uint32])
@pytest.mark.parametrize("threads", [2, 3, 8])
def test_bands_keep_the_order_of_colliding_updates(index_type, threads):
    rng = np.random.default_rng(0)
    limits = np.iinfo(index_type)
    indices = rng.choice([*range(ROWS), ROWS, limits.min, limits.max], (3, 1001)).astype(index_type)
    arguments = rng.standard_normal((ROWS, 77), np.float32), indices, rng.standard_normal((3, 1001, 77), np.float32)
    module = hlow.lower(scatter_add, *arguments)
    assert "scatter in bands" in strategy_names(normalised(module), threads=threads)
    np.testing.assert_array_equal(hlow.compile(module, threads=threads)(*arguments)[0], in_order(*arguments))


@pytest.mark.parametrize(
    ("width", "threads", "name"), [(2, 8, "scatter"), (77, 1, "scatter"), (77, 2, "scatter in bands")]
)
@for_each_target
def test_only_wide_windows_on_several_threads_take_bands(width, threads, name, target):
    module = hlow.lower(scatter_add, jnp.zeros((ROWS, width)), jnp.zeros(50000, np.int32), jnp.zeros((50000, width)))
    assert name in strategy_names(normalised(module), target=target, threads=threads)
