import gzip
import json

import numpy as np
import pytest
from support.processes import run_script

import hlow

jax = pytest.importorskip("jax")
jnp = jax.numpy

X = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)


def layer(x):
    return jnp.tanh(x @ x)


def events_in(folder):
    (path,) = folder.rglob("*.trace.json.gz")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    return [each for each in events if each.get("ph") == "X"]


def is_within(inner, outer):
    slack = 20  # microseconds, for the offset between two clocks
    return outer["ts"] - slack <= inner["ts"] and inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"] + slack


def test_each_trace_has_its_own_calls_with_their_kernels_and_lines(tmp_path):
    f = hlow.jit(layer)
    wanted = np.asarray(f(X))
    for calls in 2, 1:
        with jax.profiler.trace(tmp_path / str(calls)), jax.profiler.TraceAnnotation("mine"):
            for _ in range(calls):
                np.testing.assert_array_equal(f(X), wanted)
        np.testing.assert_array_equal(f(X), wanted)
        events = events_in(tmp_path / str(calls))
        programs = [each for each in events if each["name"] == "jit_layer"]
        kernels = [each for each in events if each["name"].startswith("#") and "dot" in each["name"]]
        assert len(programs) == len(kernels) == calls
        assert all(map(is_within, kernels, programs))
        assert is_within(programs[0], next(each for each in events if each["name"] == "mine"))
        assert kernels[0]["args"]["source"] == f"test_profiler.py:{layer.__code__.co_firstlineno + 1}"


def test_a_kernel_has_its_named_scopes(tmp_path):
    with jax.profiler.trace(tmp_path):
        hlow.jit(jax.named_call(jax.named_call(layer, name="inner"), name="outer"))(X).block_until_ready()
    (kernel,) = [each for each in events_in(tmp_path) if each["name"].startswith("#") and "dot" in each["name"]]
    assert kernel["args"]["scopes"] == "jit(layer)/outer/inner"


def test_a_traced_call_keeps_its_donation_effects_errors_and_random_state(tmp_path):
    seen = []

    def step(x):
        jax.debug.callback(lambda total: seen.append(1 / int(total)), x.sum())
        return x - 1, jax.lax.rng_uniform(0.0, 1.0, (4,))

    f = hlow.jit(step, donate_argnums=0)
    x, first = jax.block_until_ready(f(np.full(2, 2, np.int32)))
    with jax.profiler.trace(tmp_path):
        y, second = jax.block_until_ready(f(x))
        assert x.is_deleted() and y.tolist() == [0, 0] and first.tolist() != second.tolist()
        with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError"):
            jax.block_until_ready(f(y))
    assert seen == [0.25, 0.5]


def test_a_program_on_another_device_is_one_event(tmp_path):
    with jax.profiler.trace(tmp_path):
        hlow.jit(layer, device="interpreter")(X).block_until_ready()
    assert [each["name"] for each in events_in(tmp_path)].count("jit_layer") == 1


def test_a_process_may_exit_in_a_trace(tmp_path):
    script = f"""
        import jax
        jax.profiler.start_trace({str(tmp_path)!r})
        print(jax.numpy.ones(2).sum())
    """
    assert run_script(script, JAX_PLATFORMS="hlow") == "2.0\n"
