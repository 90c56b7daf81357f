"""What more work costs: the steps of loops that update a large array, and the levels or instructions to compile.

python benchmarks/scaling.py
"""

import functools
import random
import sys
import time
import timeit

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from targets import exit_status, hold

import hlow
from hlow.llvm import kernel_cache


def scan_seconds(steps, width=1024):
    """The array grows with the steps, so a copy on each step would cost a hundred times as much, not ten."""

    def fill(x):
        return lax.scan(lambda x, i: (x.at[i].set(jnp.tanh(x[i - 1]) + x[i]), None), x, jnp.arange(steps))[0]

    x = np.ones((steps, width), np.float32)
    return min(timeit.repeat(functools.partial(hlow.compile(hlow.lower(fill, x)), x), number=1, repeat=9))


def selected_update(steps):
    def body(buffer, i):
        return jnp.where(buffer[i - 1, 0] > -1, buffer.at[i].set(buffer[i - 1] * 0.5 + 1), buffer), None

    return lambda x: lax.scan(body, jnp.zeros((steps, len(x))).at[-1].set(x), jnp.arange(steps))[0]


def vmapped_while(steps):
    def member(y):
        def body(state):
            i, y, buffer = state
            return i + 1, y * 0.99 + 1, buffer.at[i].set(y)

        return lax.while_loop(lambda state: state[0] < steps - y, body, (0, y, jnp.zeros(steps)))[2]

    return lambda x: jax.vmap(member)(x[:8])


def vmapped_cond(steps):
    def member(y):
        def body(i, buffer):
            return lax.cond(buffer[i - 1] < y, lambda: buffer.at[i].set(2 * y), lambda: buffer)

        return lax.fori_loop(0, steps, body, jnp.zeros(steps))

    return lambda x: jax.vmap(member)(x[:8])


def vmapped_nested_while(steps):
    def member(y):
        def until(stop, body, state):
            return lax.while_loop(lambda state: state[0] < stop, body, state)

        def write(state):
            i, buffer = state
            return i + 1, buffer.at[i].set(y)

        return until(steps - y, lambda state: until(state[0] + 2 + y, write, state), (0, jnp.zeros(steps)))[1]

    return lambda x: jax.vmap(member)(x[:8])


def gradient_of_history(steps):
    def loss(x):
        def body(history, i):
            return history.at[i].set(jnp.sin(history[i - 1]) + 0.1 * x), None

        return (lax.scan(body, jnp.zeros((steps, len(x))), jnp.arange(steps))[0] ** 2).sum()

    return jax.grad(loss)


def gradient_of_lookups(steps):
    def loss(table):
        return lax.scan(lambda h, i: (jnp.tanh(h + table[i * 7 % steps]), h), table[0], jnp.arange(steps))[1].sum()

    return lambda x: jax.grad(loss)(jnp.outer(jnp.sin(jnp.arange(steps)), x))


def moved_carry(steps):
    def body(i, carry):
        return carry.ravel().at[i * 7].add(1).reshape(carry.shape).T.at[:, i].add(1).T

    return lambda x: lax.fori_loop(0, steps, body, jnp.tile(x, (steps, 1)))


def sparse_seconds(loop, steps):
    """A plain compiler passes over the whole array on each step of these loops, and the array grows with the steps."""
    x = np.linspace(0, 1, 32, dtype=np.float32)
    return min(timeit.repeat(functools.partial(hlow.compile(hlow.lower(loop(steps), x)), x), number=1, repeat=9))


def butterfly_seconds(levels, length):
    """To compile the first levels of a Walsh-Hadamard transform, each a reshape and a concatenation."""

    def transform(x):
        for level in range(levels):
            y = x.reshape(4, -1, 2, 2**level)
            x = jnp.stack([y[:, :, 0] + y[:, :, 1], y[:, :, 0] - y[:, :, 1]], 2).reshape(4, -1)
        return x

    module = hlow.lower(transform, np.zeros((4, length), np.float32))
    return min(timeit.repeat(lambda: hlow.compile(module, cache=False), kernel_cache.forget, number=1, repeat=3))


def program(instructions):
    """Random elementwise ops, transposes and row sums on recent values, so that few kernels are alike."""
    rng, b = random.Random(0), hlow.Builder()
    values, count = [b.parameter("f32", (48, 48)) for _ in range(4)], 0
    while count < instructions:
        x, y, kind = values[-1], rng.choice(values[-6:]), rng.random()
        if kind < 0.03:
            total = b.reduce(x, 0, dimensions=[1], to_apply=b.add)
            new, count = y - b.broadcast(total, dims=(48, 48), dimensions=[0]), count + 4
        elif kind < 0.1:
            new, count = b.tanh(x) if kind > 0.05 else b.transpose(x, dimensions=[1, 0]), count + 1
        else:
            new, count = rng.choice([b.add, b.subtract, b.multiply, b.maximum])(x, y), count + 1
        values.append(new)
    return str(b.build(values[-1]))


def compile_seconds(instructions):
    text = program(instructions)
    start = time.perf_counter()
    hlow.compile(text, cache=False)
    return time.perf_counter() - start


def main():
    few, many = scan_seconds(2000), scan_seconds(20_000)
    hold(
        many <= 12 * few,
        f"scan, 2,000 and 20,000 steps: {few * 1e3:.2f} and {many * 1e3:.2f} ms, {many / few:.1f} times",
    )
    vmapped = vmapped_while, vmapped_cond, vmapped_nested_while
    for loop in (selected_update, *vmapped, gradient_of_history, gradient_of_lookups, moved_carry):
        few, many = sparse_seconds(loop, 2000), sparse_seconds(loop, 20_000)
        name, times = loop.__name__.replace("_", " "), f"{few * 1e3:.2f} and {many * 1e3:.2f} ms"
        hold(many <= 15 * few, f"{name}, 2,000 and 20,000 steps: {times}, {many / few:.1f} times")
    many = butterfly_seconds(16, 2**16)
    for name, length in (("the same", 2**16), ("a growing", 2**8)):
        few = butterfly_seconds(8, length)
        times = f"{few:.2f} and {many:.2f} s, {many / few:.1f} times"
        hold(many <= 3 * few, f"compile, 8 and 16 levels on {name} array: {times}")
    compile_seconds(100)
    few, many = compile_seconds(5000), compile_seconds(50_000)
    hold(
        many <= 13 * few, f"compile, 5,000 and 50,000 instructions: {few:.2f} and {many:.2f} s, {many / few:.1f} times"
    )


if __name__ == "__main__":
    main()
    sys.exit(exit_status())
