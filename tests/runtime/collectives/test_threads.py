import threading

import ml_dtypes
import numpy as np
import pytest
from support import collectives
from support.collectives import reducer

import hlow
from hlow.runtime.collectives.communicator import Communicator

ADD = reducer("add", np.float32)
X = np.float32([1, 2])


def of_x(text):
    return f"x = f32[2] parameter(0)\n{text}"


@pytest.fixture
def moved(monkeypatch):
    """The collectives that replica 0 does."""
    seen, original = [], Communicator._complete

    def complete(communicator, collective, *arrays):
        if communicator.number == 0:
            seen.append(collective)
        return original(communicator, collective, *arrays)

    monkeypatch.setattr(Communicator, "_complete", complete)
    return seen


@pytest.fixture
def hook():
    yield lambda function: hlow.register_custom_call("hook", function)
    hlow.register_custom_call("hook", None)


@pytest.mark.parametrize(("device", "n"), [("cpu", 4), ("cpu", 3), ("cuda-sim", 2), ("interpreter", 5)])
def test_every_collective(device, n):
    cases = collectives.cases(n)
    run = hlow.compile(collectives.program(cases), device, replicas=n)
    for replica, results in enumerate(run.run_replicas([collectives.arguments(cases, r) for r in range(n)])):
        collectives.check(cases, replica, results)


def test_narrow_floats_are_summed_in_f32():
    run = hlow.compile(f"x = bf16[] parameter(0)\ny = all-reduce(x), {reducer('add', ml_dtypes.bfloat16)}", replicas=4)
    results = run.run_replicas([[256.0], [1.0], [1.0], [0.0]])
    assert [float(y) for (y,) in results] == [258] * 4


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("f32[4] all-gather(x), dimensions={0}, replica_groups={{1,0}}", [[2, 0], [3, 1], [2, 0], [3, 1]]),
        ("f32[8] all-gather(x), dimensions={0}, channel_id=1, replica_groups={{0,1}}", [[0, 2, 1, 3]] * 4),
        (
            "f32[4] all-gather(x), dimensions={0}, channel_id=1, use_global_device_ids=true, "
            "replica_groups={{0,3},{2,1}}",
            [[0, 3], [2, 1], [2, 1], [0, 3]],
        ),
        ("collective-permute(x), channel_id=1, source_target_pairs={{0,1},{1,0}}", [[1], [0], [3], [2]]),
        ("collective-permute(x), source_target_pairs={{0,1},{1,0}}", [[2], [3], [0], [1]]),
    ],
)
def test_groups_among_replicas_and_partitions(instruction, expected):
    body = of_x(f"y = {instruction}\nROOT t = tuple(y, u32[] replica-id(), u32[] partition-id())")
    module = hlow.parse(f"HloModule m, replica_count=2, num_partitions=2\nENTRY main {{ {body} }}")
    results = hlow.compile(str(module), "interpreter").run_replicas([[np.float32([d, d])] for d in range(4)])
    assert [y[::2].tolist() for y, _, _ in results] == expected
    assert [(r, p) for _, r, p in results] == [(0, 0), (0, 1), (1, 0), (1, 1)]


@pytest.mark.parametrize(
    ("instruction", "replicas", "message"),
    [
        (f"all-reduce(x), replica_groups={{{{0,1}},{{1,2}}}}, {ADD}", 3, "each device once"),
        (f"all-reduce(x), replica_groups={{{{0,2}}}}, {ADD}", 3, "miss replica 1 of 3"),
        (f"all-reduce(x), replica_groups={{{{0,1,2}}}}, {ADD}", 2, "names replica 2, but .* 2 replicas"),
        ("collective-permute(x), source_target_pairs={{0,4}}", 2, "names replica 4"),
        ("f32[6] all-gather(x), dimensions={0}", 2, r"gives f32\[4\], not f32\[6\]"),
        ("f32[4] all-gather(x), dimensions={0}, replica_groups={{0},{1,2}}", 3, "of one size"),
        ("f32[2] all-to-all(x), dimensions={0}", 3, "cannot be split among 3"),
        ("(f32[2], f32[2]) all-to-all(x, x)", 3, "needs 3 operands"),
        ("map(x), to_apply={ a = f32[] parameter(0) b = collective-broadcast(a) }", 2, "inside a map"),
        ("negate(x)", 0, "1 or more"),
        ("negate(x)", "2", "whole number"),
        ("negate(x)", 10**6, "at most"),
    ],
)
def test_bad_programs_are_refused_when_compiled(instruction, replicas, message):
    with pytest.raises(hlow.HlowError, match=message):
        hlow.compile(of_x(f"y = {instruction}"), replicas=replicas)


def test_a_declared_count_must_be_kept():
    with pytest.raises(hlow.ArgumentError, match="written for 2 devices, so it cannot run on 4"):
        hlow.compile("HloModule m, replica_count=2\nENTRY main { y = u32[] replica-id() }", replicas=4)


def test_bad_arguments_are_named():
    run = hlow.compile(of_x(f"y = all-reduce(x), {ADD}"), replicas=2)
    for call, message in [
        (lambda: run(X), "give run_replicas"),
        (lambda: run.run_replicas([[X]]), "each of 2 replicas, not 1"),
        (lambda: run.run_replicas([X, X]), "replica 0 must be a list"),
        (lambda: run.run_replicas([[X], [X[:1]]]), r"replica 1: argument arg0 must be float32\[2\]"),
    ]:
        with pytest.raises(hlow.ArgumentError, match=message):
            call()
    assert [y.tolist() for (y,) in run.run_replicas([[X], {"arg0": X}])] == [[2, 4]] * 2


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
def test_replicas_may_all_be_given_one_donated_array(device):
    text, x = "x = f32[3] parameter(0)  y = add(x, x)", hlow.device_put(np.ones(3, np.float32), device)
    results = hlow.compile(text, device, replicas=3, donate=0).run_replicas([[x]] * 3)
    assert [np.asarray(y).tolist() for (y,) in results] == [[2, 2, 2]] * 3
    with pytest.raises(hlow.ArgumentError, match="no argument 1"):
        hlow.compile(text, device, replicas=3, donate=1)


def test_one_replica_is_called_either_way():
    for run in (hlow.compile(of_x(f"y = all-reduce(x), {ADD}"), replicas=n) for n in (None, 1)):
        assert run(X)[0].tolist() == run.run_replicas([[X]])[0][0].tolist() == [1, 2]


def test_a_failure_stops_the_other_replicas(hook):
    hook(lambda x: np.float32([1, 1 / int(x[0])]))
    text = of_x(f'h = f32[2] custom-call(x), custom_call_target="hook"\ny = all-reduce(h), {ADD}')
    with pytest.raises(hlow.ExecutionError, match=r"replica 2: .*ZeroDivisionError"):
        hlow.compile(text, replicas=3).run_replicas([[X], [X], [0 * X]])


@pytest.mark.parametrize(("other", "message"), [("negate(x)", "has ended"), ("collective-broadcast(x)", "in another")])
def test_replicas_that_part_ways_do_not_hang(other, message):
    branches = ", ".join(f"{{ {of_x(f'y = {each}')} }}" for each in (f"all-reduce(x), {ADD}", other))
    text = of_x(f"y = conditional(s32[] parameter(1), x, x), branch_computations={{ {branches} }}")
    with pytest.raises(hlow.ExecutionError, match=message):
        hlow.compile(text, replicas=2).run_replicas([[X, 0], [X, 1]])


def test_small_all_reduces_are_combined_unless_one_needs_another(moved):
    text = f"""a = all-reduce(x), {ADD}   c = all-reduce(multiply(a, x)), {ADD}   b = all-reduce(negate(x)), {ADD}
               d = all-reduce(x), {reducer("max", np.float32)}   ROOT t = tuple(a, b, c, d)"""
    results = hlow.compile(of_x(text), "interpreter", replicas=2).run_replicas([[X], [2 * X]])
    np.testing.assert_array_equal(results, [[3 * X, -3 * X, 9 * X * X, 2 * X]] * 2)
    assert sorted(collective.size for collective in moved) == [2, 2, 4]


def test_a_gpu_works_on_between_start_and_done(hook, monkeypatch):
    has_worked, original = threading.Event(), Communicator._complete

    def complete_after_the_work(*arguments):
        assert has_worked.wait(300)
        return original(*arguments)

    monkeypatch.setattr(Communicator, "_complete", complete_after_the_work)
    hook(lambda x: has_worked.set() or x)
    text = f"""big = f32[40000] parameter(1)   s = f32[40000] all-reduce-start(big), {ADD}
               h = f32[2] custom-call(x), custom_call_target="hook"
               y = f32[40000] all-reduce-done(s)   ROOT t = tuple(y, h)"""
    big = np.arange(40000, dtype=np.float32)
    for y, h in hlow.compile(of_x(text), "cuda-sim", replicas=2).run_replicas([[X, big], [X, 2 * big]]):
        np.testing.assert_array_equal(y, 3 * big)
        np.testing.assert_array_equal(h, X)
