"""Ensembles: `vmap` or `lax.map` of a loop over thousands of independent members, and their gradients."""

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


def predators(y, rates):
    return y * jnp.stack([rates[0] - rates[1] * y[1], rates[2] * y[0] - rates[3]])


def final_count(y, rates):
    return lax.scan(lambda y, _: (y + 0.01 * predators(y, rates), None), y, length=500)[0].sum()


@workload("ensemble")
def shared_gradient(d):
    """Every member adds to the gradient of the same four rates."""

    def loss(rates, starts):
        return jax.vmap(final_count, (0, None))(starts, rates).mean()

    return jax.grad(loss), d.uniform(4).astype(np.float64), d.uniform(d.size(1024, 4096), 2).astype(np.float64)


@workload("ensemble")
def map_gradient(d):
    def loss(rates, starts):
        return lax.map(lambda y: final_count(y, rates), starts).mean()

    return jax.grad(loss), d.uniform(4).astype(np.float64), d.uniform(d.size(1024, 4096), 2).astype(np.float64)


@workload("ensemble")
def diffrax_solves(d):
    import diffrax

    def solve(rates):
        term, steps = diffrax.ODETerm(lambda t, y, _: predators(y, rates)), diffrax.PIDController(1e-8, 1e-8)
        times = diffrax.SaveAt(ts=jnp.linspace(0, 10, 21))
        return diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 10, 0.05, jnp.ones(2), saveat=times, stepsize_controller=steps
        ).ys

    return jax.vmap(solve), d.uniform(d.size(1024, 4096), 4).astype(np.float64)


@workload("ensemble")
def numpyro_chains(d):
    """Vectorised NUTS chains, on a logistic regression."""
    import numpyro
    from numpyro.distributions import Bernoulli, Normal

    def model(x, y):
        numpyro.sample("y", Bernoulli(logits=x @ numpyro.sample("w", Normal().expand([5]))), obs=y)

    data = d.normal(100, 5, dtype=np.float64), d.integers(2, 100)
    kernel = numpyro.infer.NUTS(model, step_size=0.1, adapt_step_size=False)
    start = kernel.init(jax.random.split(jax.random.PRNGKey(0), d.size(256, 1024)), 0, None, data, {})

    def chains(state):
        return lax.fori_loop(0, 5, lambda _, state: kernel.sample(state, data, {}), state).z["w"]

    return chains, start
