"""Launches do the same from a table as from code."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.guarded import bits_of
from support.pipeline import cpu_code

import hlow
from hlow.backends.cpu import tuning
from hlow.buffers.thunks import Launch, walk

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.standard_normal(5000, np.float32)
SQUARE, LONG = RANDOM.standard_normal((96, 96), np.float32) / 9, RANDOM.standard_normal(300_000, np.float32)


def mixed(square, long):
    """A group, kernels of several phases and of one thread, a constant, and a loop too slow to be optimised."""
    group = [jnp.tanh(long[: 5000 + i]) for i in range(3)]
    looped = lax.fori_loop(0, 3, lambda _, x: jnp.sin(x @ x).T, square)
    return group, looped, long.sum(), jnp.sort(long), long[:5000] * TABLE, square[0, :3] + 1


@pytest.mark.parametrize("threads", [1, 8])
def test_a_table_gives_the_same_bits(threads, monkeypatch):
    module = hlow.lower(mixed, SQUARE, LONG)
    wanted = bits_of(hlow.compile(module, threads=threads)(SQUARE, LONG))
    monkeypatch.setattr(tuning, "TABLE_LEAST_LAUNCHES", 1)
    monkeypatch.setattr(tuning, "TABLE_LEAST_COST", 0)
    text = cpu_code(module, threads=threads).text
    assert "call void @kernel" not in text and ("\ni64 -1, " in text) == (threads > 1)  # a row that waits for its group
    assert bits_of(hlow.compile(module, threads=threads)(SQUARE, LONG)) == wanted


@pytest.mark.parametrize(("size", "is_table"), [(96, True), (16, False)])
def test_only_launches_that_dwarf_the_walk_go_in_one(size, is_table):
    def deep(x):
        for _ in range(30):
            x = jnp.tanh(x @ x)
        return x

    code = cpu_code(hlow.lower(deep, SQUARE[:size, :size]))
    assert sum(isinstance(x, Launch) for x in walk(code.plan.thunks)) >= 30
    assert ("@launches" in code.text) == is_table
