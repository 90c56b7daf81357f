"""Train a network with each batch split among the ranks: mpiexec -n 2 python examples/data_parallel.py.

Without mpiexec it runs on one device, and prints the same losses.
"""

import argparse
import time
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from mpi4py import MPI

FEATURES, RATE = 64, 0.05


def squared_error(layers, x, y):
    for weights, bias in layers[:-1]:
        x = jnp.tanh(x @ weights + bias)
    weights, bias = layers[-1]
    return jnp.mean((x @ weights + bias - y) ** 2)


@jax.jit
def step(layers, x, y):
    loss, gradients = jax.value_and_grad(squared_error)(layers, x, y)
    return loss, jax.tree.map(lambda p, gradient: p - RATE * gradient, layers, gradients)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=8192)
    parser.add_argument("--width", type=int, default=256)
    options = parser.parse_args()

    jax.config.update("jax_platforms", "hlow")
    if MPI.COMM_WORLD.size > 1:
        jax.distributed.initialize()
    if options.batch % jax.device_count() or options.steps < 1:
        parser.error(f"there must be a step, and a batch that {jax.device_count()} devices can share evenly")

    rng, sizes = np.random.default_rng(0), [FEATURES, options.width, options.width, options.width, 1]
    layers = [(np.float32(rng.normal(0, m**-0.5, (m, n))), np.zeros(n, np.float32)) for m, n in pairwise(sizes)]
    x = rng.standard_normal((options.batch, FEATURES), np.float32)
    y = np.sin(x[:, :1] + x[:, 1:2])

    mesh, seconds = Mesh(jax.devices(), "batch"), []
    layers = jax.device_put(layers, NamedSharding(mesh, P()))
    x, y = jax.device_put((x, y), NamedSharding(mesh, P("batch")))
    for number in range(options.steps):
        start = time.perf_counter()
        loss, layers = jax.block_until_ready(step(layers, x, y))
        seconds.append(time.perf_counter() - start)
        if jax.process_index() == 0:
            print(f"step {number}: loss {loss:.6f}")
    if jax.process_index() == 0:
        print(f"median step: {1e3 * np.median(seconds):.2f} ms")


if __name__ == "__main__":
    main()
