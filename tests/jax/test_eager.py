"""Eager ops start on generic kernels, and move to code of their own."""

import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable
from support.gates import Gated, native_of, on_hlow
from support.processes import run_script

import hlow.frontends.text
from hlow.backends.cpu import tuning
from hlow.backends.cpu.backend import BACKEND
from hlow.errors import UnsupportedError
from hlow.jax import envelopes, platforms
from hlow.jax.internals import executables
from hlow.llvm import linker
from hlow.system import fingerprint

X = np.arange(120 * 130, dtype=np.float32).reshape(120, 130)


@pytest.fixture(autouse=True)
def _on_hlow(monkeypatch):
    monkeypatch.setattr(tuning, "GENERIC_VISIBLE_SHARE", 0)  # so any loss shows, however slow this machine is
    with jax.default_device(jax.devices("hlow")[0]):
        yield


def compiled(function, *arguments, **options):
    """Afresh, whatever JAX has compiled before."""
    jax.clear_caches()
    return jax.jit(function).lower(*arguments).compile(options or None)


def test_a_new_shape_needs_no_llvm_and_no_stub(monkeypatch):
    def ops(x):
        return jnp.where(x > 3, jnp.maximum(x, x[0]), 0.5).T[1:]

    for n in 2, 40:
        ops(on_hlow(X[:n, :n]))
    monkeypatch.setattr(linker, "native", None)
    monkeypatch.setattr(BACKEND, "image", None)
    monkeypatch.setattr(platforms, "stub_module", None)
    x = X[:23, :37]
    np.testing.assert_array_equal(ops(on_hlow(x)), np.where(x > 3, np.maximum(x, x[0]), 0.5).T[1:])


def test_an_envelope_is_written_only_once_jaxlib_has_written_the_like(monkeypatch):
    stubs, stub_module = [], platforms.stub_module
    monkeypatch.setattr(platforms, "stub_module", lambda *args: stubs.append(args) or stub_module(*args))
    monkeypatch.setattr(envelopes, "_written", lambda *_: b"another release's")
    for n in 3, 4:
        assert jnp.invert(np.arange(n, dtype=np.int16)).tolist() == [~i for i in range(n)]
    assert len(stubs) == 2


def test_random_initialisers_keep_their_bits():
    key = jax.random.key(5)
    for function in (
        jax.random.split,
        jax.tree_util.Partial(jax.random.normal, shape=(7, 33)),
        jax.tree_util.Partial(jax.random.truncated_normal, lower=-2, upper=2, shape=(3, 2, 5)),
    ):
        generic, specialised = (compiled(function, key, generic_kernels=is_on) for is_on in (True, False))
        assert native_of(generic).calls_left and not native_of(specialised).calls_left
        bits = [np.asarray(jax.random.key_data(x) if x.ndim == 1 else x) for x in (generic(key), specialised(key))]
        assert bits[0].tobytes() == bits[1].tobytes()


def test_a_users_function_is_generic_only_if_that_costs_next_to_nothing():
    assert native_of(compiled(lambda x: x + 1, X[0])).calls_left
    assert native_of(compiled(jnp.transpose, X)).calls_left and not native_of(compiled(lambda x: x.T, X)).calls_left


def test_a_program_is_specialised_within_a_few_calls_from_any_threads():
    transpose, x = compiled(jnp.transpose, X), on_hlow(X)
    for _ in range(tuning.GENERIC_FEW_CALLS):
        np.testing.assert_array_equal(transpose(x), X.T)
    assert not native_of(transpose).successor
    with ThreadPoolExecutor(4) as threads:
        assert all(np.array_equal(y, X.T) for y in threads.map(transpose, [x] * 12))
    assert native_of(transpose).successor
    loaded = weakref.ref(executables._origins[id(transpose.runtime_executable())].loaded)
    del transpose
    jax.clear_caches()
    jnp.negative(x)  # which frees what native code has let go of
    gc.collect()
    assert loaded() is None


def test_a_loss_that_does_not_show_is_borne_until_it_would_pay_for_a_share_of_the_compile(monkeypatch):
    monkeypatch.setattr(tuning, "GENERIC_VISIBLE_SHARE", math.inf)
    transpose, x, calls = compiled(jnp.transpose, X), on_hlow(X), 0
    while not native_of(transpose).successor and calls < 10_000:
        transpose(x)
        calls += 1
    assert 100 < calls < 1000


def test_queued_calls_outlast_the_change():
    gate, diff = Gated(lambda x: x * 2), compiled(jnp.diff, on_hlow(range(4)))
    native_of(diff).calls_left = 3
    try:
        pending = gate.call(on_hlow([1, 2, 4, 8]))
        results = [diff(pending) for _ in range(5)]
        assert native_of(diff).successor and not any(x.is_ready() for x in results)
    finally:
        gate.open()
    assert [x.tolist() for x in results] == [[2, 4, 8]] * 5


def test_a_failure_to_specialise_is_reported_and_the_next_call_tries_again(monkeypatch):
    def refuse(_):
        raise UnsupportedError("not today")

    transpose = compiled(jnp.transpose, X)
    native_of(transpose).calls_left = 1
    with monkeypatch.context() as patch, pytest.raises(jax.errors.JaxRuntimeError, match="not today"):
        patch.setattr(BACKEND, "image", refuse)
        transpose(X)
    assert np.array_equal(transpose(X), X.T) and native_of(transpose).successor


def test_the_cache_keeps_the_steps_and_then_the_specialised_code(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOW_CACHE", "on")
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fingerprint, "compiler_digest", lambda: "this code")
    compiled(jnp.transpose, X)
    with monkeypatch.context() as patch:
        patch.setattr(hlow.frontends.text, "parse_mlir", None)
        hit = compiled(jnp.transpose, X)
        assert np.array_equal(hit(X), X.T) and native_of(hit).calls_left
    assert all(np.array_equal(hit(X), X.T) for _ in range(tuning.GENERIC_FEW_CALLS))
    monkeypatch.setattr(hlow.frontends.text, "parse_mlir", None)
    later = compiled(jnp.transpose, X)
    assert np.array_equal(later(X), X.T) and not native_of(later).calls_left


def test_the_cache_finds_a_kernel_in_any_company(tmp_path):
    script = """
        import numpy as np, jax, jax.numpy as jnp
        from hlow.llvm import runtime_functions
        x = jax.device_put(np.ones(99, np.float32), jax.devices("hlow")[0])
        if {is_second}:
            runtime_functions._compile = None
        print(float(np.asarray(x * x if {is_second} else jnp.hypot(x, x))[0]))
    """
    settings = {"HLOW_CACHE": "on", "HLOW_CACHE_DIR": str(tmp_path)}
    first, second = (float(run_script(script.format(is_second=each), **settings)) for each in (False, True))
    assert (first, second) == (pytest.approx(2**0.5), 1)


def test_a_serialised_program_is_specialised():
    loaded = serialize_executable.deserialize_and_load(
        *serialize_executable.serialize(compiled(jnp.transpose, X)), backend="hlow"
    )
    assert np.array_equal(loaded(X), X.T) and not native_of(loaded).calls_left


def test_only_jaxs_own_functions_get_threefry_as_one_call():
    key, normal = jax.random.key(3), jax.tree_util.Partial(jax.random.normal, shape=(5,))
    own, users = jax.jit(normal).lower(key), jax.jit(lambda key: normal(key)).lower(key)
    assert "threefry2x32_ffi" in own.as_text() and "threefry2x32_ffi" not in users.as_text()
    assert own.compile()(key).tolist() == users.compile()(key).tolist()
