import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.lines import strategy_names
from support.pipeline import check_on_cpu, normalised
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


@pytest.mark.parametrize(
    ("before", "after", "count"), [((70,), (), 1100), ((3, 5), (11,), 40), ((5,), (3,), 2), ((2,), (), 90)]
)
def test_windows_across_rows_keep_the_order_of_colliding_updates(before, after, count):
    rng, axis = np.random.default_rng(0), len(before)
    indices = rng.integers(-2, ROWS + 2, count, np.int32)
    table, updates = (rng.standard_normal((*before, n, *after), np.float32) for n in (ROWS, count))
    function = scatter_add
    for _ in before:
        function = jax.vmap(function, (0, None, 0))
    module = hlow.lower(function, table, indices, updates)
    assert ("scatter by rows" in strategy_names(normalised(module))) == (before != (2,))
    wanted = in_order(np.moveaxis(table, axis, 0), indices, np.moveaxis(updates, axis, 0))
    np.testing.assert_array_equal(hlow.compile(module)(table, indices, updates)[0], np.moveaxis(wanted, 0, axis))


def test_colliding_updates_of_short_rows_keep_their_order():
    rng = np.random.default_rng(0)
    table, updates = (rng.standard_normal((701, 3, n), np.float32) for n in (5, 9))
    arguments = table, np.int32([4, 0, 4, 7, 4, -9, 1, 0, 4]), updates
    check_on_cpu(hlow.lower(lambda x, i, u: x.at[..., i].add(u), *arguments), arguments)


def test_each_member_of_a_batch_has_indices_of_its_own_for_its_rows():
    function = jax.vmap(jax.vmap(scatter_add, (0, None, 0)))
    module = hlow.lower(function, jnp.zeros((3, 9, 4)), jnp.zeros((3, 20), np.int32), jnp.zeros((3, 9, 20)))
    assert "scatter by rows" in strategy_names(normalised(module))
    check_on_cpu(module)


@pytest.mark.parametrize(
    ("shape", "source", "window"),
    [
        ("3,20,20", "3,20,20", "size=1x13x13 pad=0_0x6_6x6_6"),
        ("2,9,41", "2,5,21", "size=1x3x3 stride=1x2x2 pad=0_0x1_1x1_1"),
        ("9,9,19", "5,5,19", "size=5x5x1"),
        ("9,9,19", "4,4,19", "size=3x3x1 stride=2x2x1"),
        ("8,30,3", "7,29,3", "size=2x2x1"),
        ("21,4", "20,2", "size=2x3"),
        ("21,4", "21,1", "size=1x4"),
        ("4,4", "1,1", "size=4x4"),
        ("5", "12", "size=2 pad=4_4"),
    ],
)
def test_pooling_gradients_take_windows_in_order(shape, source, window):
    check_on_cpu(f"""
        ge {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = pred[] compare(a, b), direction=GE }}
        alternate {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] subtract(b, a) }}
        ENTRY main {{
            x = f32[{shape}] parameter(0)
            g = f32[{source}] parameter(1)
            one = f32[] constant(1)
            ROOT y = f32[{shape}] select-and-scatter(x, g, one), window={{{window}}}, select=ge, scatter=alternate
        }}
    """)
