"""A trip costs what it touches, and gives the interpreter's bits."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.pipeline import cpu_code, normalised
from support.sparse_loops import failure_of, has_the_interpreters_bits, largest_step_of_a_trip

import hlow
from hlow.interpreter import evaluate
from hlow.interpreter.evaluator import prepare
from hlow.ir import Computation, Op, build
from hlow.passes.simplify import simplify
from hlow.passes.sparse_updates import sparsify_updates
from hlow.passes.sparse_updates.regions import Region
from hlow.runtime.host import Host

ROWS = 1024
IDS = np.array([3, 3, 0, 7, ROWS - 1, 2, ROWS, 5, -1, 4, 3, 6], np.int32)


def floats(*dims):
    values = np.random.default_rng(0).standard_normal(dims).astype(np.float32)
    return np.where(abs(values) < 0.5, np.float32(-0.0), values)


def looped(step):
    return lambda b, ids: lax.scan(lambda b, i: (step(b, i), None), b, ids)[0]


def nested(step):
    return lambda b, ids: looped(looped(step))(b, ids.reshape(3, -1))


def mapped(function):
    return lambda b, ids: jax.vmap(function)(jnp.stack([b, -b]), jnp.stack([ids, ids[::-1] + 1]))


def backwards(function):
    return lambda b, ids: jax.vjp(lambda b: function(b, ids), b)[1](b)[0]


def shift(b, i):
    return b.at[i].set(b[i - 1] * 2)


def sometimes(step):
    return lambda b, i: jnp.where(i % 2 == 0, step(b, i), b)


def plus_zeros(b, i):
    return b + jnp.zeros_like(b).at[i].set(b[i + 1])


def lookups(table, ids):
    def inner(h, i):
        return h * 0.5 + table[i] + table[i + 1], None

    total = lax.scan(lambda h, some: lax.scan(inner, h, some), table[0], ids.reshape(3, -1))[0]
    return jnp.zeros_like(table).at[0].set(total)


def of_complex(b, ids):
    return looped(sometimes(lambda z, i: z.at[i + jnp.arange(2)].add(z[i - 1])))(lax.complex(b, -b), ids)


def attends(b, i):
    """The new version is needed whole, and then the old one is again."""
    new = shift(b, i)
    return jnp.where(new.max() > i, new, b)


def until_positive(b, i):
    """An uncounted loop, which ends only because of its own updates; and how many trips it made."""
    return lax.while_loop(lambda s: s[0][i % 9, 0] < 0, lambda s: (s[0].at[i % 9].add(0.25), s[1] + 1), (b, 0.0))


def counts_trips(b, i):
    b, trips = until_positive(shift(b, i), i)
    return b.at[20].add(trips)


def while_there_are_indices(step):
    def run(b, ids):
        return lax.while_loop(lambda s: s[0] < ids[0] + 4, lambda s: (s[0] + 1, step(s[1], ids[s[0]])), (0, b))[1]

    return run


def counts_discarded_trips(b, i):
    new, trips = until_positive(b, i)
    return jnp.where(i % 2 == 0, new, b).at[20].add(trips)


def shares_trips(b, ids):
    """A member's result depends on the trips of another, whose own is discarded."""

    def step(both, i):
        new, trips = jax.vmap(until_positive)(both, i)
        return jnp.where((i % 2 == 0)[:, None, None], new.at[:, 20].add(trips[::-1, None]), both)

    return looped(step)(jnp.stack([b, -b]), jnp.stack([ids, ids + 1], 1))


def layer_by_layer(b, i):
    layers = b.reshape(2, -1, 4)
    for k in (1, i % 3):
        layers = layers.at[k].set(shift(layers[k], i))
    return layers.reshape(b.shape)


def descends(rates):
    return looped(lambda b, i: b - jnp.array(rates)[i % 3] * jax.grad(lambda b: b[i].sum())(b))


def in_a_branch(b, i):
    def look_ahead():
        return lax.fori_loop(0, 9, lambda k, b: shift(b, i + k), b)[i + 3]

    return b.at[i].set(lax.cond(i > 2, look_ahead, lambda: b[0]))


SPARSE = {
    "select": looped(sometimes(shift)),
    "gradient of a select": backwards(looped(sometimes(shift))),
    "vmapped gradient of a switch": mapped(
        backwards(looped(lambda b, i: lax.switch(i % 3, [shift, lambda b, _: b, lambda b, i: shift(b, i + 1)], b, i)))
    ),
    "gradient of a cond under a select": backwards(
        looped(sometimes(lambda b, i: lax.cond(i > 2, shift, lambda b, _: b, b, i)))
    ),
    "gradient of nested lookups": backwards(lookups),
    "gradient of nested updates": backwards(nested(shift)),
    "selected inner loop": mapped(looped(sometimes(lambda b, i: looped(shift)(b, i + jnp.arange(3))))),
    "selected inner while": looped(sometimes(counts_trips)),
    "while in a vmapped while": mapped(while_there_are_indices(counts_trips)),
    "while in a vmapped cond": mapped(looped(lambda b, i: lax.cond(i > 2, counts_trips, lambda b, _: b, b, i))),
    "inner loop in a branch": looped(in_a_branch),
    "a -0 on every trip": looped(lambda b, i: plus_zeros(b, i).at[i + 2].set(-0.0)),
    "zeros added to some members": mapped(looped(sometimes(plus_zeros))),
    "reset": looped(lambda b, i: jnp.where(i == 7, 0, shift(b, i))),
    "one-hot": mapped(looped(lambda b, i: jnp.where((jnp.arange(ROWS) != i)[:, None], b, b[i - 1] * 2))),
    "a slice that is written back": looped(sometimes(layer_by_layer)),
    "a vmapped slice that is written back": mapped(looped(layer_by_layer)),
    "a slice that all members write back": lambda b, ids: jax.vmap(looped(layer_by_layer), (0, None))(
        jnp.stack([b, -b]), ids
    ),
    "a read through a column": looped(lambda b, i: b.at[i].set(b[:, 0][i - 1])),
    "zeros times a rate": descends([0.5, -2.0, 0.0]),
    "zeros times an infinite rate": descends([0.5, np.inf, -1.0]),
    "zeros over a divisor": looped(lambda b, i: b + jnp.zeros_like(b).at[i].set(1) / (i - jnp.array([7, 99, -9, 1]))),
    "complex": of_complex,
    "narrow indices": looped(sometimes(lambda b, i: lax.dynamic_update_slice(b, b[:3], [i.astype(jnp.uint8)] * 2))),
    "integers": lambda b, ids: looped(lambda b, i: plus_zeros(b, i) | b * jnp.zeros_like(b).at[i].set(3))(
        (b * 9).astype(int), ids
    ),
    "a product is rounded before it is added": looped(lambda b, i: b + jnp.zeros_like(b).at[i].set(b[1] * b[2])),
}
DENSE = {
    "attention": mapped(looped(attends)),
    "a discarded loop's trips": looped(counts_discarded_trips),
    "a discarded member's trips": mapped(looped(counts_discarded_trips)),
    "another member's trips": shares_trips,
    "too many regions": looped(
        sometimes(lambda b, i: lax.fori_loop(0, 18, lambda k, b: b.at[i + k].set(1), b, unroll=True))
    ),
    "a dense use of zeros": looped(lambda b, i: jnp.maximum(b, z := jnp.zeros_like(b).at[i].set(b[0])) + z[i + 1]),
    "a transpose of a reshape": looped(
        lambda b, i: b.at[i].set(1)[:960].reshape(6, -1).T.reshape(6, -1).T.reshape(-1, 4)[jnp.arange(ROWS) % 960]
    ),
}


@pytest.mark.parametrize("name", SPARSE)
def test_a_trip_costs_what_it_touches(name):
    arguments = floats(ROWS, 4), IDS
    module = hlow.lower(SPARSE[name], *arguments)
    assert largest_step_of_a_trip(cpu_code(module)) < ROWS
    assert has_the_interpreters_bits(module, arguments)


@pytest.mark.parametrize("name", DENSE)
def test_a_trip_that_needs_a_whole_array_is_still_right(name):
    arguments = floats(ROWS, 4), IDS
    assert has_the_interpreters_bits(hlow.lower(DENSE[name], *arguments), arguments)


@pytest.mark.parametrize("seed", range(10))
def test_random_loops(seed):
    assert failure_of(seed, "cuda-sim" if seed % 5 == 0 else "cpu") is None


def test_a_while_in_a_tile_of_vmapped_whiles_touches_little():
    def member(stop):
        def burst(s):
            return lax.while_loop(
                lambda t: t[0] < s[0] + stop % 3 + 1, lambda t: (t[0] + 1, t[1].at[t[0]].set(t[0])), s
            )

        return lax.while_loop(lambda s: s[0] < stop, burst, (0, jnp.zeros(ROWS, int)))[1]

    stops = np.arange(16, dtype=np.int32)
    module = hlow.lower(jax.vmap(member), stops)
    assert largest_step_of_a_trip(cpu_code(module)) < ROWS
    assert has_the_interpreters_bits(module, [stops])


def adds(b, i):
    return b + jnp.zeros_like(b).at[i].set(1.5)


def sweeps_of(function, **options):
    """How many times it adds 0 to a whole array."""
    arguments, count = (floats(ROWS, 4), IDS), 0
    entry = sparsify_updates(simplify(normalised(hlow.lower(function, *arguments))), **options)

    def counting(node, run):
        def counted(*operands):
            nonlocal count
            count += 1
            return run(*operands)

        return counted if node.op is Op.ADD and node.shape.size >= ROWS else run

    prepare(entry, Host(), counting)(*arguments)
    return count


@pytest.mark.parametrize(
    ("function", "sweeps"),
    [
        (lambda b, ids: looped(adds)(jnp.ones_like(b), ids), 0),
        (looped(adds), 1),
        (nested(adds), 1),
        (mapped(looped(sometimes(adds))), 2),
        (looped(lambda b, i: adds(b, i).at[0].set(jnp.where(i == 7, -0.0, 1))), 2),
    ],
)
def test_zeros_are_added_only_while_there_may_be_a_negative_one(function, sweeps):
    assert sweeps_of(function) == sweeps


def test_a_sum_that_is_flushed_may_be_a_negative_zero():
    assert sweeps_of(lambda b, ids: looped(adds)(jnp.ones_like(b), ids), flushes_subnormals=True) == 1


def test_a_loop_that_updates_in_place_is_left_alone():
    entry = simplify(normalised(hlow.lower(nested(lambda b, i: shift(shift(b, i), i + 1)), floats(ROWS, 4), IDS)))
    assert sparsify_updates(entry) is entry


def test_side_effects_keep_their_order():
    seen = []

    def step(b, i):
        def noted(b):
            jax.debug.callback(lambda i: seen.append(int(i)), i, ordered=True)
            return shift(b, i)

        new = lax.cond(i > 4, noted, lambda b: b, b)
        jax.debug.callback(lambda i: seen.append(int(i)), -i, ordered=True)
        return jnp.where(i % 2 == 0, new, b)

    hlow.jit(looped(step))(floats(ROWS, 4), IDS[:5])
    assert seen == [-3, -3, 0, 7, -7, ROWS - 1, 1 - ROWS]


@pytest.mark.parametrize("dims", [(24,), (6, 4), (2, 12), (4, 1, 6), (2, 3, 2, 2)])
def test_a_reshaped_region_has_the_same_elements(dims):
    array = build.constant(np.arange(24).reshape(2, 3, 4))
    for sizes in itertools.product([1, 2], [1, 2, 3], [1, 3, 4]):
        region = Region.of(array.dims, sizes, [build.constant(np.int32(start)) for start in (1, 9, -1)])
        both = build.tuple_of(build.reshape(x.read(array), [math.prod(sizes)]) for x in (region, region.reshaped(dims)))
        np.testing.assert_array_equal(*evaluate(Computation("both", [], both), []))
