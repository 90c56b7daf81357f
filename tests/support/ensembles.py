"""Random vmapped loops, on integers so that every order of a sum is exact. In some, the members do mix.

python -m support.ensembles FIRST_SEED COUNT
"""

import sys
from contextlib import contextmanager
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import hlow
from hlow.backends.cpu import tuning

TABLE = np.arange(24, dtype=np.int32).reshape(6, 4) ** 2 % 7

# Each makes a new vector from a member's vector v [4] and matrix m [3, 4], and from what all share: w [4, 4] and i.
APART = [
    lambda v, m, w, i: v * 3 + i,
    lambda v, m, w, i: v @ w,
    lambda v, m, w, i: w @ v,
    lambda v, m, w, i: (m.T @ m)[1] + m[2],
    lambda v, m, w, i: (m @ w).sum(0),
    lambda v, m, w, i: jnp.roll(v, 1) - v[::-1],
    lambda v, m, w, i: jnp.pad(v, (1, 2))[::2] + m.reshape(2, 6)[1, :4],
    lambda v, m, w, i: jnp.asarray(TABLE)[v[0] % 6],
    lambda v, m, w, i: m[v[1] % 3] + m[i % 3],
    lambda v, m, w, i: m[:, w[0] % 4][0] + v[m[0] % 4],
    lambda v, m, w, i: v.at[v[2] % 6].set(i),
    lambda v, m, w, i: v.at[m[0] % 4].add(m[1]),
    lambda v, m, w, i: v.at[w[1] % 4].max(m[1]),
    lambda v, m, w, i: lax.dynamic_update_slice(v, m[0, :2], (v[3] % 4,)),
    lambda v, m, w, i: m.at[v[0] % 4].set(v).max(0),
    lambda v, m, w, i: v + jnp.argmax(m.ravel()).astype(v.dtype),
    lambda v, m, w, i: jnp.sort(m, axis=0)[1] + jnp.argsort(v).astype(v.dtype),
    lambda v, m, w, i: jnp.cumsum(v) + lax.top_k(m.ravel(), 4)[0],
    lambda v, m, w, i: lax.reduce_window(m, np.int32(0), lax.add, (3, 2), (1, 1), ((0, 0), (1, 0)))[0],
    lambda v, m, w, i: lax.conv(m[None], w[:3, :3, None] + w[0, :2], (1,), "SAME")[0, 1],
    lambda v, m, w, i: jax.random.randint(jax.random.key(v[0]), (4,), 0, 9, v.dtype),
    lambda v, m, w, i: lax.cond(v[0] > v[1], lambda: v + 1, lambda: m[0]),
    lambda v, m, w, i: lax.switch(i % 3, [lambda: v + 1, lambda: m[0], lambda: jnp.ones_like(v)]),
    lambda v, m, w, i: lax.while_loop(lambda s: s[1] > 0, lambda s: (s[0] * 2 + 1, s[1] - 1), (v, v[0] % 4))[0],
    lambda v, m, w, i: lax.scan(lambda c, row: (c * 2 + row, c.sum()), v, jnp.tile(m, (4, 1)))[1][-4:],
    lambda v, m, w, i: lax.optimization_barrier((v, w))[0] + w[0],
    lambda v, m, w, i: v + lax.axis_index("members").astype(v.dtype),
    lambda v, m, w, i: lax.bitcast_convert_type(v * 999, jnp.int8)[1].astype(v.dtype) + lax.clamp(i, v, 40),
    lambda v, m, w, i: lax.bitcast_convert_type(jnp.tile(v.astype(jnp.int8), (4, 1)), v.dtype),
    lambda v, m, w, i: m.ravel() @ jnp.tile(w, (3, 1)) + jnp.tile(w, (1, 3)) @ m.ravel(),
    lambda v, m, w, i: (jnp.tile(m, (8, 6)) @ jnp.tile(m, (8, 6)).T)[1:5, 2],
    lambda v, m, w, i: jnp.einsum("ab,b,ac->c", m, v, m) + jnp.einsum("ab,ab->a", w, jnp.tile(v, (4, 1))),
]
MIXING = [
    lambda v, m, w, i: v + lax.psum(v, "members"),
    lambda v, m, w, i: v + lax.all_gather(v, "members")[1],
    lambda v, m, w, i: lax.all_gather(m[0] + v, "members")[v[0] % 2],
    lambda v, m, w, i: lax.all_gather(v, "members")[::-1][lax.axis_index("members")],
    lambda v, m, w, i: lax.cond(lax.pmax(v[0], "members") % 2 > 0, lambda: v + 1, lambda: m[0]),
    lambda v, m, w, i: lax.while_loop(
        lambda x: lax.pmax((x[0] % 4 > 0) & (x[1] < 5), "members"), lambda x: x + 1, v % 5
    ),
]


def random_program(seed):
    """A function, its arguments, and whether its members mix."""
    rng = np.random.default_rng(seed)
    steps, mixes = list(rng.choice(APART, rng.integers(1, 4))), rng.random() < 0.25
    if mixes:
        steps.insert(rng.integers(len(steps) + 1), rng.choice(MIXING))
    kinds = ["scan", "fori", "sums"] if mixes else ["scan", "fori", "sums", "while", "two scans", "map", "map and sum"]
    kind, axis = rng.choice(kinds), int(rng.integers(2))

    def member(v, m, w):
        def trip(state, i):
            v, m = state
            for step in steps:
                v = (step(v, m, w, i) + v) % 101
            return (v, m.at[i % 3].add(v)), v

        trips = jnp.arange(9, dtype=jnp.int32)
        if kind == "fori":
            return lax.fori_loop(0, w[0, 0] % 3 + 2, lambda i, state: trip(state, i)[0], (v, m))
        if kind == "while":
            return lax.while_loop(lambda s: s[1] < v[0] % 7, lambda s: (trip(*s)[0], s[1] + 1), ((v, m), trips[0]))
        if kind == "sums":

            def summing(state, i):
                (state, v), total = trip(state[0], i), state[1]
                return (state, total * 3 % 101 + lax.psum(v, "members")), lax.psum(jnp.outer(v, v), "members")

            return lax.scan(summing, ((v, m), w[0]), trips)
        if kind == "map":
            return lax.map(lambda row: lax.scan(trip, (row + v, m), trips), m)
        if kind == "map and sum":
            return lax.scan(lambda total, row: (total * 2 + lax.scan(trip, (row, m), trips)[0][0], total), v, m)
        state, stacked = lax.scan(trip, (v, m), trips)
        if kind == "two scans":
            return lax.scan(
                lambda state, row: trip(state, row.sum() if row.ndim else row), state, stacked, reverse=True
            )
        return state, stacked.sum(0) if axis else stacked

    count, outer = int(rng.choice([3, 8, 12, 17, 24, 40, 67])), [3] * (rng.random() < 0.2)
    function = jax.vmap(member, (axis, 0, None), axis_name="members")
    if outer:
        function = jax.vmap(function, (0, 0, None))
    shapes = [*outer, *([4, count] if axis else [count, 4])], [*outer, count, 3, 4], [4, 4]
    return function, [rng.integers(0, 50, shape, np.int32) for shape in shapes], mixes


@contextmanager
def eager():
    """Tile and share even the least work."""
    with mock.patch.multiple(tuning, ENSEMBLE_LEAST_COST=0, TASK_COST=10, LEAST_TASK_COST=1, ENSEMBLE_ENOUGH_TILES=1):
        yield


def lowered(function, arguments):
    return hlow.parse(jax.jit(function, keep_unused=True).lower(*arguments).as_text())


def notes(executable):
    """What `explain` says of the loops, a line for each."""
    return "\n".join(each.note for each in executable.explain().loops)


def check(function, arguments, **options):
    """The CPU has the interpreter's results, on several threads. Gives what `explain` says of the loops."""
    module = lowered(function, arguments)
    wanted = jax.tree.leaves(hlow.compile(module, device="interpreter")(*arguments))
    with eager():
        executable = hlow.compile(module, device="cpu", threads=3, cache=False, **options)
        for got, want in zip(jax.tree.leaves(executable(*map(np.copy, arguments))), wanted, strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
        return notes(executable)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        function, arguments, mixes = random_program(seed)
        print(seed, "mixes" if mixes else "apart", check(function, arguments).split("\n"), flush=True)
