"""Loops of independent members, as JAX emits them: which are tiled and why not, and values against the interpreter."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.ensembles import APART, MIXING, check, eager, lowered, notes, random_program

import hlow
from hlow.backends.cpu import tuning
from hlow.ir import Op


def numbers(*shape, dtype=np.int32):
    return np.random.default_rng(0).integers(0, 50, shape).astype(dtype)


def scanned(steps):
    """A scan whose every trip takes these steps of `support.ensembles`, vmapped."""

    def member(v, m, w):
        def trip(v, i):
            return sum(step(v, m, w, i) for step in steps) % 101, v

        return lax.scan(trip, v, jnp.arange(9, dtype=jnp.int32))

    return jax.vmap(member, (0, 0, None), axis_name="members")


def said(function, *arguments):
    """With the usual thresholds."""
    return notes(hlow.compile(lowered(function, arguments), "cpu", threads=4))


def stirred(x):
    for factor in range(3, 9):
        x = (x * factor + 1) % 101
    return x


@pytest.mark.parametrize("seed", range(12))
def test_random_vmapped_loops(seed):
    function, arguments, _ = random_program(seed)
    check(function, arguments)


@pytest.mark.parametrize("first", range(0, len(APART), 4))
def test_every_kind_of_op_goes_into_a_tile(first):
    said = check(scanned(APART[first : first + 4]), [numbers(67, 4), numbers(67, 3, 4), numbers(4, 4)])
    assert said.startswith("67 members in tiles of") and "in parallel" in said


@pytest.mark.parametrize("step", MIXING)
def test_members_that_mix_stay_together(step):
    assert check(scanned([step]), [numbers(24, 4), numbers(24, 3, 4), numbers(4, 4)]).startswith("not tiled")


@pytest.mark.parametrize(
    ("step", "why"),
    [
        (lambda x: x + x.T, "transpose|two axes|add"),
        (lambda x: x + jnp.roll(x, 1, (0, 1)), "slice|concatenate"),
        (lambda x: x @ x, "dot"),
        (lambda x: x + x.sum(0) + x.sum(1, keepdims=True), "reduce"),
        (lambda x: x + x[:, 0] + x[0][:, None], "slice|two axes|add"),
        (lambda x: x.reshape(8, 32).T.reshape(16, 16) + x, "reshape|two axes|add"),
    ],
)
def test_a_square_that_mixes_along_both_axes(step, why):
    said = check(lambda x: lax.fori_loop(0, 40, lambda _, x: step(x) % 101, x), [numbers(16, 16)])
    assert said.startswith("not tiled") and any(word in said for word in why.split("|"))


# Members that stop at different trips.


def countdown(x):
    return lax.while_loop(lambda s: s[0] > 0, lambda s: (s[0] - 1, stirred(s[1])), (x, x))[1]


@pytest.mark.parametrize("count", [8, 16, 17, 47])
def test_a_tile_stops_with_its_own_members(count):
    assert f"{count} members in tiles" in check(jax.vmap(countdown), [np.sort(numbers(count))])


def test_a_loop_until_all_are_done():
    def function(x):
        def trip(s):
            return jnp.where(s[0] <= 0, s[0], s[0] - 1), jnp.where(s[0] <= 0, s[1], stirred(s[1]))

        return lax.while_loop(lambda s: ~jnp.all(s[0] <= 0), trip, (x, x))

    assert "40 members in tiles" in check(function, [np.sort(numbers(40))])


@pytest.mark.parametrize(
    ("goes_on", "masks", "kept", "why"),
    [
        (jnp.any, False, 1, "may change after a member has finished"),
        (jnp.any, True, 2, "may change after a member has finished"),  # the count of trips is the slowest's
        (jnp.all, True, 1, "its condition mixes the members"),
        (lambda p: ~jnp.any(~p), True, 1, "its condition mixes the members"),
        (lambda p: p.sum() > 3, True, 1, "reduce mixes the members"),
    ],
)
def test_a_tile_may_not_stop_if_its_result_depends_on_the_others(goes_on, masks, kept, why):
    def function(x):
        def trip(s):
            left, y, trips = s
            y = jnp.where((left > 0) | (not masks), stirred(y + left), y)
            return jnp.where(left > 0, left - 1, left), y, trips + 1

        return lax.while_loop(lambda s: goes_on(s[0] > 0), trip, (x, x, 0))[1 : kept + 1]

    assert why in check(function, [np.sort(numbers(40)) + 1])


def asking(is_asked):
    """As an FSAL solver does, it branches on whether any member is at some stage."""

    def function(x):
        def trip(s):
            left, y, flag = s
            new = lax.cond(jnp.any(flag), lambda: stirred(y), lambda: stirred(y + 1))
            return jnp.where(left > 0, left - 1, left), jnp.where(left > 0, new, y), is_asked(flag, left > 0, y)

        return lax.while_loop(lambda s: jnp.any(s[0] > 0), trip, (x, x, x == x.max()))[1]

    return function


def test_a_question_that_settles_is_asked_outside():
    said = check(asking(lambda flag, goes_on, y: jnp.where(goes_on, False, flag)), [np.sort(numbers(40))])
    assert "until its members no longer mix" in said and "40 members in tiles" in said


def test_a_question_that_comes_back_mixes_the_members():
    said = check(asking(lambda flag, goes_on, y: jnp.where(goes_on, y == 7, flag)), [np.sort(numbers(40))])
    assert said.startswith("not tiled")


@pytest.mark.parametrize(("shift", "is_tiled"), [(0, True), (1, False)])
@pytest.mark.parametrize("has_own_place", [False, True])
def test_a_masked_update_must_write_back_what_it_read(has_own_place, shift, is_tiled):
    """As Equinox's buffers do."""

    def function(x, log):
        def write(row, at, value, goes_on):
            return row.at[at].set(jnp.where(goes_on, value, row[at + shift]))

        def trip(s):
            trips, left, y, log = s
            if has_own_place:
                log = jax.vmap(write)(log, y % 8, y, left > 0)
            else:
                old = lax.dynamic_slice_in_dim(log, trips + shift if shift else trips, 1, 1)
                log = lax.dynamic_update_slice_in_dim(log, jnp.where((left > 0)[:, None], y[:, None], old), trips, 1)
            return trips + 1, jnp.where(left > 0, left - 1, left), jnp.where(left > 0, stirred(y), y), log

        return lax.while_loop(lambda s: (s[0] < 60) & jnp.any(s[1] > 0), trip, (0, x, x, log))[3]

    assert ("40 members in tiles" in check(function, [np.sort(numbers(40)), numbers(40, 64)])) == is_tiled


def test_a_test_that_may_contract_to_an_fma_is_made_once():
    """Were the condition's copy an FMA and the body's not, they would disagree for ever on the first member."""

    def member(x, y):
        return lax.while_loop(lambda s: (s[0] * s[0] - y > 0) & (s[1] < 5), lambda s: (s[0] * s[0], s[1] + 1), (x, 0))

    x = np.float32([1 + 2**-12, 1.5])
    module = lowered(jax.vmap(member), [x, x * x])
    for device in "cpu", "cuda-sim":
        fused = hlow.compile(module, device).explain().code.fused
        (loop,) = (x for x in fused.nodes if x.op is Op.LOOP)
        ops = {x.op for callee in loop.attrs["condition"].call_graph() for x in callee.nodes}
        assert ops.isdisjoint({Op.FMA, Op.MULTIPLY})
        assert np.asarray(hlow.compile(module, device)(x, x * np.float32([1, 0.5]))[1]).tolist() in ([0, 5], [5, 5])


# Sums over the members, and gradients.


def orbit(x, rates):
    return lax.scan(lambda x, _: (x * rates[0] + x[::-1] * rates[1], None), x, length=10)[0].sum()


@pytest.mark.parametrize("count", [64, 67])
def test_the_gradient_of_what_all_members_share(count):
    function = jax.grad(lambda rates, xs: jax.vmap(orbit, (0, None))(xs, rates).sum())
    said = check(function, [np.float32([1, -1]), numbers(count, 2, dtype=np.float32) % 3])
    assert said.count(f"{count} members in tiles") == 1 and "it accumulates" in said


def test_a_dot_that_adds_up_the_members():
    def function(x):
        return lax.scan(lambda x, _: (stirred(x), x.T @ x), x, length=9)

    assert "67 members in tiles" in check(function, [numbers(67, 3)])


def test_a_sum_that_is_used_beside_the_members_after_the_loop():
    def function(x):
        def trip(i, state):
            x, sums = state
            return stirred(x), lax.dynamic_update_slice(sums, x.sum(0).reshape(1, 2), (i, 0))

        x, sums = lax.fori_loop(0, 9, trip, (x, jnp.zeros_like(x[:9])))
        return lax.scan(lambda x, total: (stirred(x + total), None), x, sums)[0]

    said = check(function, [numbers(67, 2)])
    assert said.count("67 members in tiles") == 2 and "it accumulates" not in said


def test_narrow_floats_are_not_added_up_in_parts():
    def function(x):
        return lax.scan(lambda x, _: (x * x - x, lax.reduce(x, x.dtype.type(0), lax.add, [0])), x, length=30)

    assert "reduce mixes" in check(function, [numbers(64, dtype=np.float16) % 2])


def test_the_same_bits_on_any_number_of_threads():
    def loss(rates, xs):
        def step(x, _):
            return jnp.tanh(x @ rates) + x / 2, None

        return jax.vmap(lambda x: lax.scan(step, x, length=20)[0])(xs).sum()

    rng = np.random.default_rng(0)
    arguments = [rng.standard_normal(shape, np.float32) for shape in ((3, 3), (1001, 3))]
    module = lowered(jax.grad(loss, (0, 1)), arguments)
    one, many = (hlow.compile(module, "cpu", threads=threads) for threads in (1, 7))
    assert "1001 members in tiles" in notes(many) and "in parallel" in notes(many)
    for got, same, want in zip(many(*arguments), one(*arguments), hlow.compile(module, "interpreter")(*arguments)):
        assert got.tobytes() == same.tobytes()
        np.testing.assert_allclose(got, want, atol=1e-4 * abs(want).max())


def test_donated_state():
    assert "67 members in tiles" in check(jax.vmap(countdown), [numbers(67)], donate=[0])


# What is not worth it.


def repeated(step, trips=1000):
    return lambda x, *others: lax.fori_loop(0, trips, lambda i, x: step(i, x, *others), x)


def test_the_reasons_for_leaving_a_loop_whole():
    x = numbers(1024)
    assert "too little work" in said(repeated(lambda i, x: x * x % 7, 50), x[:16])
    assert "all scalars" in said(repeated(lambda i, x: x * x % 7), x[0])
    assert "too few members" in said(repeated(lambda i, x: stirred(x), 10**5), x[:2])
    assert "shared by all" in said(repeated(lambda i, x, y: stirred(x) + (y * i % 7).max()), x, numbers(1 << 20))
    tables = jax.ShapeDtypeStruct((1024, 1 << 18), np.int32)
    assert "touches too little" in said(jax.vmap(repeated(lambda i, x, table: stirred(table[x]), 50)), x, tables)


@pytest.mark.parametrize(("points", "is_alone"), [(400, True), (5, False)])
def test_members_that_fit_in_one_vector_go_alone_if_each_fills_the_lanes(points, is_alone):
    def member(w, xs):
        return lax.fori_loop(0, 3000, lambda _, w: (w + ((xs @ w) ** 2).sum()) % 7, w)

    function, arguments = jax.vmap(member, (0, None)), [numbers(2, 6), numbers(points, 6)]
    assert ("in tiles of 1;" in said(function, *arguments)) == is_alone
    check(function, arguments)


def test_columns_of_a_large_array_go_in_wide_tiles_or_none():
    def recurrence(xs):
        return lax.scan(lambda state, x: (jnp.tanh(state + x),) * 2, xs[0], xs)[1]

    cached, large, huge = (said(recurrence, jax.ShapeDtypeStruct((n, 1024), "float32")) for n in (200, 1000, 9000))
    narrow, wide = (int(re.search(r"tiles of (\d+)", note)[1]) for note in (cached, large))
    assert wide >= 4 * narrow
    assert "longer to copy than to compute" in huge


def test_a_large_gradient_is_not_stacked_for_a_few_members():
    def loss(w, h):
        return lax.scan(lambda h, _: (jnp.tanh(h @ w), None), h, length=128)[0].sum()

    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((128, 128), (32, 128))]
    assert "it accumulates" not in said(jax.grad(loss), *shapes)


def test_both_loops_of_a_gradient_take_the_tiles_that_the_second_needs():
    def loss(w, h):
        return lax.scan(lambda h, _: (jnp.tanh(h @ w), None), h, length=128)[0].sum()

    notes = said(jax.grad(loss), *(jax.ShapeDtypeStruct(shape, np.float32) for shape in ((16, 16), (1024, 16))))
    assert notes.count("1024 members in tiles") == 1 and "it accumulates" in notes


def test_tiles_are_few_enough_for_their_copies_of_shared_state(monkeypatch):
    def function(x):
        return lax.scan(lambda s, _: ((stirred(s[0]), s[1] * 3), s[1]), (x, x[0]), length=1000)

    monkeypatch.setattr(tuning, "ENSEMBLE_MOST_BYTES", 17_000)
    assert "4096 members in tiles of 1024" in said(function, numbers(4096))
    monkeypatch.setattr(tuning, "ENSEMBLE_MOST_BYTES", 1000)
    assert "too much shared state" in said(function, numbers(4096))


# The host.


def test_side_effects_keep_a_loop_whole():
    seen = []

    def step(i, x):
        jax.debug.callback(lambda i: seen.append(int(i)), i, ordered=True)
        return stirred(x)

    with eager():
        hlow.jit(repeated(step, 5))(numbers(64)).block_until_ready()
    jax.effects_barrier()
    assert seen == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("passes_value", "note"), [(False, "64 members in tiles"), (True, "it calls the host")])
def test_a_check_that_raises_does_not_keep_a_loop_whole(passes_value, note):
    def fail(_):
        raise ValueError("too far")

    def step(i, x, limit):
        given = i if passes_value else 0
        step = lax.cond(i > limit, lambda: jax.pure_callback(fail, limit, given), lambda: limit)
        return stirred(x + step)

    x, function = numbers(64), repeated(step, 20)
    with eager():
        run = hlow.compile(hlow.lower(function, x, x[0]), "cpu", threads=3, cache=False)
        assert note in notes(run)
    np.testing.assert_array_equal(run(x, np.int32(30))[0], jax.jit(function)(x, np.int32(30)))
    with pytest.raises(Exception, match="too far"):
        run(x, np.int32(10))


def test_the_nan_trap_sees_into_an_ensemble():
    x = np.full(64, 100, np.float32)
    with eager():
        run = hlow.compile(lowered(repeated(lambda i, x: jnp.sqrt(x) ** 2 - 1, 20), [x]), "cpu", trap_nans=True)
    np.testing.assert_allclose(run(x)[0], 80, rtol=1e-5)
    x[50] = 10.5
    with pytest.raises(hlow.ExecutionError, match=r"sqrt.*made a NaN"):
        run(x)


def test_a_diffrax_solve():
    diffrax = pytest.importorskip("diffrax")

    def solve(rate):
        term, steps = diffrax.ODETerm(lambda t, y, _: -rate * y), diffrax.PIDController(rtol=1e-5, atol=1e-7)
        times = diffrax.SaveAt(ts=jnp.linspace(0, 1, 5))
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.1, 1.0, saveat=times, stepsize_controller=steps).ys

    rates = np.linspace(0, 9, 1001, dtype=np.float32)
    run = hlow.compile(hlow.lower(jax.vmap(solve), rates), "cpu", threads=3)
    assert "1001 members in tiles" in notes(run) and "in parallel" in notes(run)
    np.testing.assert_allclose(run(rates)[0], np.exp(-np.outer(rates, np.linspace(0, 1, 5))), atol=1e-4)
