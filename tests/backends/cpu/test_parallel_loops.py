"""Loops whose trips run on many threads: which do, and that they then do what one thread would."""

import ctypes
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.ensembles import check, eager, lowered, notes

import hlow
from hlow.backends.cpu import tuning

ROWS = np.random.default_rng(0).integers(0, 50, (37, 5), np.int32)


@pytest.fixture
def undistributed(monkeypatch):
    """Or the work would move to a parallel loop of its own, ahead of the updates."""
    monkeypatch.setattr(tuning, "ENSEMBLE_MOST_BYTES", 0)


def churn(row):
    """Its elements mix, so there is nothing to tile."""
    return lax.fori_loop(0, 50, lambda _, x: (x * 3 + x[::-1] + x.sum()) % 101, row)


def mapped(rows):
    return lax.map(churn, rows)


def filling(update, trips=30):
    """A loop that updates a window of its state, and gives its counter too."""

    def function(rows, out):
        return lax.while_loop(lambda s: s[0] < trips, lambda s: (s[0] + 1, update(*s, rows)), (0, out))

    return function


def put(out, part, at):
    return lax.dynamic_update_slice(out, part, (at, 0))


@pytest.mark.parametrize(
    "update",
    [
        lambda i, out, rows: out.at[i].set(churn(rows[i])),
        lambda i, out, rows: out.at[33 - i].set(churn(rows[i]) + i),
        lambda i, out, rows: out.at[i + 2, 1:3].set(churn(rows[i])[:2]),
        lambda i, out, rows: put(out, lax.dynamic_slice(out, (i, 0), (1, 5)) + churn(rows[i]), i),
    ],
)
@pytest.mark.parametrize("donate", [[], [0, 1]])
def test_trips_that_fill_windows_of_their_own(update, donate):
    assert check(filling(update), [ROWS, ROWS + 1], donate=donate).startswith("in parallel")


@pytest.mark.parametrize(
    "update",
    [
        lambda i, out, rows: out.at[i + 1].set(churn(out[i])),
        lambda i, out, rows: out.at[i + 1, 0].set(out[i, 0] + churn(rows[i])[0]),
        lambda i, out, rows: out.at[i].set(out[i + 1] + churn(rows[i])),
        lambda i, out, rows: put(out, jnp.stack([churn(rows[i])] * 2), i),  # the windows overlap
        lambda i, out, rows: put(out, churn(rows[i])[None], 2 * i),  # the last are clamped onto one
        lambda i, out, rows: put(out, churn(rows[i])[None], i - 3),  # the first wrap around
        lambda i, out, rows: out.at[rows[i, 0] % 7].set(churn(rows[i])),
        lambda i, out, rows: out.at[i].set(churn(rows[i])).at[0].add(1),
        lambda i, out, rows: put(out, churn(rows[i])[None], (i + 240).astype(jnp.uint8).astype(i.dtype) - 240),
        lambda i, out, rows: put(out, lax.dynamic_slice(out, (i, 0), (1, 5)) + churn(rows[i]), i + 1),
    ],
)
def test_trips_that_meet_stay_in_order(update, undistributed):
    assert not check(filling(update), [ROWS, ROWS + 1]).startswith("in parallel")


def test_a_carried_scalar_keeps_the_trips_in_order(undistributed):
    def function(rows):
        return lax.scan(lambda seed, row: (seed * 3 % 101, churn(row + seed)), rows[0, 0], rows)

    assert not check(function, [ROWS]).startswith("in parallel")


def test_an_accumulator_is_left_to_a_second_loop_and_keeps_its_order(monkeypatch):
    def function(rows):
        return lax.scan(lambda total, row: (total + 10.0 ** (churn(row) % 4) / 3, total), jnp.zeros(5), rows)

    with eager():
        apart = hlow.compile(lowered(function, [ROWS]), "cpu", threads=3, cache=False)
        assert notes(apart).startswith("in parallel") and "it accumulates" in notes(apart)
    monkeypatch.setattr(tuning, "ENSEMBLE_MOST_BYTES", 0)
    whole = hlow.compile(lowered(function, [ROWS]), "cpu", threads=1, cache=False)
    assert "it accumulates" not in notes(whole)
    assert [x.tobytes() for x in apart(ROWS)] == [x.tobytes() for x in whole(ROWS)]


def test_only_the_outer_of_two_loops_forks():
    said = check(lambda rows: lax.map(mapped, rows.reshape(6, 6, 5)), [ROWS[:36]])
    assert said.startswith("in parallel") and "a loop around it has the threads" in said


def test_a_parallel_loop_inside_a_serial_one():
    def function(rows):
        return lax.fori_loop(0, rows[0, 0] % 2 + 3, lambda _, rows: mapped(rows[::-1, ::-1]), rows)

    assert "in parallel" in check(function, [ROWS])


def said(function, shape, threads):
    module = lowered(function, [jax.ShapeDtypeStruct(shape, np.float32)])
    return notes(hlow.compile(module, "cpu", threads=threads, cache=False))


def smoothing(rows):
    return lax.map(lambda row: lax.while_loop(lambda x: x[0] > 1, lambda x: jnp.tanh(x + x[::-1]), row), rows)


def test_the_threads_go_where_more_of_them_have_work():
    assert "in parallel" in said(smoothing, (20, 1 << 18), 4)
    assert "its kernels keep more threads busy" in said(smoothing, (20, 1 << 18), 64)
    assert "too little work" in said(lambda rows: lax.map(jnp.cumsum, rows), (20, 8), 4)


def test_each_thread_has_only_so_much_memory(monkeypatch):
    monkeypatch.setattr(tuning, "PARALLEL_LOOP_MOST_BYTES", 100)
    assert "too much memory" in said(smoothing, (20, 1 << 18), 4)
    assert "in parallel" in said(smoothing, (20, 64), 4)  # for its kernels could not use the threads
    tiled = said(lambda rows: lax.fori_loop(0, 50, lambda _, x: jnp.tanh(x + x[:, ::-1]), rows), (20, 1 << 18), 4)
    assert tiled == "20 members in tiles of 1; in parallel, as 20 tasks"  # for the whole would take more


def test_trips_that_call_lapack():
    matrices = np.random.default_rng(0).standard_normal((12, 40, 40), np.float32)
    run = hlow.compile(hlow.lower(lambda xs: lax.map(lambda x: jnp.linalg.qr(x[:16, :16])[1], xs), matrices), threads=3)
    assert "in parallel" in notes(run)
    np.testing.assert_allclose(abs(run(matrices)[0]), abs(np.linalg.qr(matrices[:, :16, :16])[1]), atol=1e-4)


def reporting(calls, is_wanted):
    def report(first):
        calls.append((int(first), threading.get_ident()))
        return first + 1

    def one(row):
        first = lax.cond(is_wanted(row[0]), lambda: jax.pure_callback(report, row[0], row[0]), lambda: row[0])
        return churn(row + first)

    return one


def test_host_calls_in_a_branch_come_once_each_and_in_order():
    calls, rows = [], np.tile(ROWS, (20, 1))
    one = reporting(calls, lambda first: first < 0)
    run = hlow.compile(hlow.lower(lambda rows: lax.map(one, rows), rows), "cpu", threads=3)
    assert notes(run).startswith("in parallel")
    np.testing.assert_array_equal(run(rows)[0], mapped(rows + rows[:, :1]))
    assert not calls
    rows[[5, 400, 739], 0] = -3, -1, -2
    np.testing.assert_array_equal(run(rows)[0], mapped(rows + rows[:, :1] + (rows[:, :1] < 0)))
    assert calls == [(first, threading.get_ident()) for first in (-3, -1, -2)]


def test_trips_that_cannot_be_run_again_do_not_speculate():
    one = reporting([], lambda first: first == ROWS[20, 0])
    function = filling(lambda i, out, rows: put(out, lax.dynamic_slice(out, (i, 0), (1, 5)) + one(rows[i]), i))
    with eager():
        run = hlow.compile(hlow.lower(function, ROWS, ROWS), "cpu", threads=3, cache=False)
        assert "in parallel" not in notes(run)
    np.testing.assert_array_equal(run(ROWS, ROWS)[1], jax.jit(function)(ROWS, ROWS)[1])


def test_a_host_call_on_every_trip_keeps_them_in_order():
    def one(row):
        return churn(jax.pure_callback(np.negative, row, row))

    with eager():
        assert "in parallel" not in notes(hlow.compile(hlow.lower(lambda rows: lax.map(one, rows), ROWS), "cpu"))


def test_a_profile_counts_every_trip():
    with eager():
        run = hlow.compile(lowered(mapped, [ROWS]), "cpu", threads=3, cache=False)
        profile = run.profile(ROWS)
    assert "in parallel" in str(profile.explanation)
    assert {timing.runs for timing in profile.timings} >= {37, 37 * 50}


def test_an_export_runs_its_trips_on_threads(tmp_path):
    rows = np.tile(ROWS, (20, 1))
    module = lowered(mapped, [rows])
    assert notes(hlow.compile(module, "cpu", threads=3)).startswith("in parallel")
    hlow.export(module, tmp_path)
    nbytes = int((tmp_path / "model.h").read_text().split("(size_t)")[1].partition(")")[0])
    library, out = ctypes.CDLL(str(tmp_path / "libmodel.so")), np.empty_like(rows)
    addresses = [ctypes.byref(ctypes.c_void_p(x.ctypes.data)) for x in (rows, out)]
    assert library.model_run(*addresses, ctypes.create_string_buffer(nbytes)) == 0
    np.testing.assert_array_equal(out, mapped(rows))


def test_the_nan_trap_names_the_first_trip_that_makes_one():
    rows = ROWS.astype(np.float32)
    with eager():
        module = lowered(lambda rows: lax.map(lambda row: churn(jnp.sqrt(row) // 1), rows), [rows])
        run = hlow.compile(module, "cpu", threads=3, trap_nans=True)
    np.testing.assert_array_equal(run(rows)[0], mapped(np.sqrt(rows) // 1))
    rows[[11, 30], 2] = -1
    with pytest.raises(hlow.ExecutionError, match=r"sqrt.*made a NaN.*iteration 11"):
        run(rows)
