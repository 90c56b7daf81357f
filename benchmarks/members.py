"""Ensembles: `vmap` of a loop over thousands of independent members."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from registry import workload


@workload("ensemble")
def lorenz(d):
    def orbit(state, rho):
        def step(_, s):
            x, y, z = s
            return s + 0.002 * jnp.stack([10 * (y - x), x * (rho - z) - y, x * y - 8 / 3 * z])

        return lax.fori_loop(0, 500, step, state)

    n = d.size(1024, 4096)
    return jax.vmap(orbit), d.normal(n, 3, dtype=np.float64), d.uniform(n, low=1, high=20).astype(np.float64)


@workload("ensemble")
def collatz(d):
    """Members stop after very different numbers of trips."""

    def length(start):
        def step(state):
            n, count = state
            return jnp.where(n & 1, 3 * n + 1, n >> 1), count + 1

        return lax.while_loop(lambda state: state[0] > 1, step, (start, 0))[1]

    return jax.vmap(length), d.integers(1 << 20, d.size(8192, 65536), dtype=np.int64)


@workload("ensemble")
def rollouts(d):
    """A small policy steers each member."""

    def reward(state, first, second):
        def step(x, _):
            x = 0.9 * x + 0.1 * jnp.tanh(x @ first) @ second
            return x, -(x @ x)

        return lax.scan(step, state, length=200)[1].sum()

    return jax.vmap(reward, (0, None, None)), d.normal(d.size(1024, 4096), 8), d.weights(8, 32), d.weights(32, 8)
