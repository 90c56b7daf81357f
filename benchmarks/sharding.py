"""Sharded training steps, NumPyro's parallel chains and bare collectives, beside XLA:CPU with as many devices.

    python benchmarks/sharding.py [--devices 2] [--match REGEX] [--rounds 8]

Each side has a process of its own. They take turns, and a figure is the best call. A ratio is XLA's time over hlow's.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

SECONDS = 0.3  # of calls, in each round


def normal(*dims):
    return np.random.default_rng(dims).standard_normal(dims, np.float32)


def weight(rows, columns):
    return normal(rows, columns) / np.float32(rows**0.5)


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def mlp():
    """Weights, a batch, and the loss."""

    def loss(weights, x, labels):
        for w in weights[:-1]:
            x = jax.nn.gelu(x @ w)
        return cross_entropy(x @ weights[-1], labels)

    weights = [weight(784, 1024), weight(1024, 1024), weight(1024, 512), weight(512, 10)]
    return weights, (normal(256, 784), np.arange(256) % 10), loss


def transformer(layers=2, width=256, heads=8, words=1024, batch=8, length=128):
    def norm(x):
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    def loss(weights, tokens, labels):
        embedding, blocks, head = weights
        x = embedding[tokens]
        for *projections, out, up, down in blocks:
            q, k, v = ((norm(x) @ w).reshape(*x.shape[:2], heads, -1) for w in projections)
            x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ out
            x += jax.nn.gelu(norm(x) @ up) @ down
        return cross_entropy(norm(x) @ head, labels)

    block = [*[weight(width, width)] * 4, weight(width, 4 * width), weight(4 * width, width)]
    tokens = np.random.default_rng(0).integers(words, size=(batch, length + 1))
    return (normal(words, width), [block] * layers, weight(width, words)), (tokens[:, :-1], tokens[:, 1:]), loss


def training(model, spec, mesh):
    """A step of Adam, with the batch split among the devices. `spec` shards the weights and the optimiser's state."""
    import optax

    weights, batch, loss = model()
    optimiser = optax.adam(1e-4)

    def step(state, batch):
        weights, moments = state
        value, gradients = jax.value_and_grad(loss)(weights, *batch)
        updates, moments = optimiser.update(gradients, moments)
        return (optax.apply_updates(weights, updates), moments), value

    state = weights, optimiser.init(weights)
    shardings = jax.tree.map(lambda x: NamedSharding(mesh, spec if x.ndim else P()), state)
    state, batch = jax.device_put(state, shardings), jax.device_put(batch, NamedSharding(mesh, P("i")))
    jitted = jax.jit(step, out_shardings=(shardings, None), donate_argnums=0)

    def call():
        nonlocal state
        state, value = jitted(state, batch)
        return value

    return call


def chains(mesh):
    """A hierarchical logistic regression by NUTS, with a chain on each device. Its time includes compiling."""
    import numpyro
    from numpyro.distributions import Bernoulli, HalfNormal, Normal
    from numpyro.infer import MCMC, NUTS

    x = normal(1000, 20)
    y = x @ normal(20) + 3 * normal(1000) > 0

    def model():
        spread = numpyro.sample("spread", HalfNormal(1))
        slopes = numpyro.sample("slopes", Normal(0, spread).expand([20]))
        numpyro.sample("y", Bernoulli(logits=x @ slopes), obs=y)

    def call():
        mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=5000, num_chains=mesh.size, progress_bar=False)
        mcmc.run(jax.random.key(0))
        return mcmc.get_samples(group_by_chain=True)["spread"]

    return call


def manual(body, elements, mesh):
    x = jax.device_put(np.ones(mesh.size * elements, np.float32), NamedSharding(mesh, P("i")))
    jitted = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=P("i"), out_specs=P("i"), check_vma=False))
    return lambda: jitted(x)


def many_means(x):
    return lax.fori_loop(0, 1000, lambda _, x: lax.pmean(x, "i"), x)


WORKLOADS = {
    "MLP, data parallel": partial(training, mlp, P()),
    "MLP, fully sharded": partial(training, mlp, P("i")),
    "transformer, data parallel": partial(training, transformer, P()),
    "transformer, fully sharded": partial(training, transformer, P("i")),
    "parallel chains": chains,
    "a call with one tiny all-reduce": partial(manual, lambda x: lax.psum(x, "i"), 8),
    "1,000 tiny all-reduces in a loop": partial(manual, many_means, 8),
    "a 16 MB all-reduce": partial(manual, lambda x: lax.psum(x, "i"), 1 << 22),
}


def best_time(call):
    times, deadline = [], time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < deadline or not times:
        call().block_until_ready()
        times.append(time.perf_counter() - start)
    return min(times)


def serve(name, devices):
    """Print the mean of the first call's result, and then a time for each line that is read."""
    jax.config.update("jax_num_cpu_devices", devices)
    call = WORKLOADS[name](Mesh(jax.devices(), "i"))
    print(np.mean(np.asarray(call())), flush=True)
    for _ in sys.stdin:
        print(best_time(call), flush=True)


def start(platform, name, devices):
    command = [sys.executable, __file__, "--serve", name, "--devices", str(devices)]
    environment = {**os.environ, "JAX_PLATFORMS": platform, "HLOW_CACHE": "off"}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def next_time(side):
    print(file=side.stdin, flush=True)
    return float(side.stdout.readline())


def race(name, devices, rounds):
    """XLA's best time, and hlow's."""
    with start("cpu", name, devices) as theirs, start("hlow", name, devices) as ours:
        expected, found = (float(side.stdout.readline()) for side in (theirs, ours))
        np.testing.assert_allclose(found, expected, rtol=0.05 if name == "parallel chains" else 1e-4, err_msg=name)
        return np.min([[next_time(theirs), next_time(ours)] for _ in range(rounds)], 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--match", default="")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--serve", choices=WORKLOADS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve, args.devices)
    for name in filter(re.compile(args.match).search, WORKLOADS):
        theirs, ours = race(name, args.devices, args.rounds)
        print(f"{name:34} XLA {theirs * 1e3:9.3f} ms  hlow {ours * 1e3:9.3f} ms  {theirs / ours:6.2f}x", flush=True)


if __name__ == "__main__":
    main()
