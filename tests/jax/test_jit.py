import gc
import inspect
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import hlow

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

from jax.experimental import checkify, io_callback, sparse  # noqa: E402

from hlow.jax import internals, modules  # noqa: E402
from hlow.jax.internals import backends  # noqa: E402

A = np.random.default_rng(0).normal(size=(5, 5)).astype(np.float32)
X = A[0]


def on_hlow(x):
    return all(leaf.device.platform.startswith("hlow") for leaf in jax.tree.leaves(x))


def assert_close(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5)


PROGRAMS = {
    "tree": lambda a: {"sum": a.sum(0), "pair": (a, a.T > 0), "none": None, "empty": a[:0]},
    "scan": lambda a: lax.scan(lambda c, x: (jnp.tanh(c + x), c), a[0], a),
    "random": lambda a: a + jax.random.normal(jax.random.key(1), a.shape),
    "ragged": jax.grad(lambda a: jnp.tanh(lax.ragged_dot(a, jnp.stack([a, a.T, -a]), np.int32([3, 0, 1]))).sum()),
    "solve": lambda a: jnp.linalg.solve(a, a[0]),
    "eigh": lambda a: jnp.linalg.eigvalsh(a + a.T),
    "complex": lambda a: jnp.fft.fft(a),
    "platform": lambda a: lax.platform_dependent(a, cpu=lambda x: x + 1, tpu=lambda x: x),
    "sparse": lambda a: sparse.BCSR.fromdense(a, nse=25) @ a[0],
    "sink": lambda a: (lax.dce_sink(a + 1, prevent_mlir_dce=True), -a),
    "callback": lambda a: jax.pure_callback(np.sin, a, a + 1) * 2,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_are_xlas(name):
    ours = hlow.jit(PROGRAMS[name])(A)
    assert on_hlow(ours)
    assert_close(ours, jax.jit(PROGRAMS[name])(A))


def test_it_nests_in_jaxs_transformations():
    def f(x):
        return jnp.sin(x) @ x

    for transform, x in (jax.grad, X), (jax.vmap, A), (lambda g: jax.jit(lambda y: g(y) + 1), X):
        ours = transform(hlow.jit(f))(x)
        assert on_hlow(ours)
        assert_close(ours, transform(f)(x))


def test_it_takes_jits_arguments_and_forms():
    class Model:
        @hlow.jit(static_argnames=("self", "n"), compiler_options={"threads": 1})
        def head(self, x, n):
            """The first few."""
            return x[:n]

    assert Model().head(x=X, n=2).tolist() == X[:2].tolist()
    assert Model.head.__doc__ == "The first few."
    assert str(inspect.signature(Model.head)) == "(self, x, n)"
    assert hlow.jit(jnp.sin).eval_shape(X).shape == (5,)
    assert hlow.jit(jnp.sin).lower(X).compile().memory_analysis().output_size_in_bytes == 20
    with pytest.raises(hlow.ArgumentError, match="threads"):
        hlow.jit(jnp.cos, compiler_options={"threads": -1})(X)


def test_a_misspelt_option_is_refused_and_xlas_are_not():
    assert hlow.jit(abs, compiler_options={"xla_cpu_enable_fast_math": False})(-1) == 1
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"'trap_nan'.*trap_nans"):
        hlow.jit(abs, compiler_options={"trap_nan": True})(-1)


def test_any_byte_but_zero_is_true_as_in_numpy():
    mask = np.uint8([96, 0, 255]).view(bool)
    results = hlow.jit(lambda x: (x.astype(np.uint8), x.sum(), x == jnp.ones_like(x)))(mask)
    assert [x.tolist() for x in results] == [[1, 0, 1], 2, [True, False, True]]


def test_it_traces_once_and_not_at_all_when_jit_is_disabled():
    traces = []
    negate = hlow.jit(lambda x: traces.append(x) or -x)
    assert negate(negate(negate(jnp.asarray(X)))).tolist() == (-X).tolist() and len(traces) == 1
    with jax.disable_jit():
        assert hlow.jit(lambda x: x if x > 0 else -x)(jnp.asarray(-2)) == 2


def test_arguments_come_from_anywhere():
    negate, cpu = hlow.jit(lambda x: -x), jax.devices("cpu")[0]
    elsewhere = hlow.jit(lambda x: x, device="interpreter")(A)
    for x in A, negate(-A), jax.device_put(A, cpu), jnp.asarray(A), elsewhere, A.T.copy().T, A[::-1].copy()[::-1]:
        np.testing.assert_array_equal(negate(x), -A)
    np.testing.assert_array_equal(negate(np.broadcast_to(X, (5, 5))), [-X] * 5)
    assert negate(jnp.asarray(1.0)).weak_type
    assert jax.device_put(negate(A), cpu).device == cpu


@pytest.mark.parametrize("dtype", ["bool", "int4", "uint16", "bfloat16", "float8_e4m3fn", "float32", "complex64"])
def test_every_type_goes_in_out_and_into_large_constants(dtype):
    values = np.random.default_rng(1).integers(0, 4, (3, 700)).astype(getattr(jnp, dtype))
    same, constant, other = hlow.jit(lambda x: (x, values, values[::-1]))(values.T)
    assert same.dtype == constant.dtype == values.dtype
    assert [np.asarray(x).tolist() for x in (same.T, constant, other[::-1])] == [values.tolist()] * 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2", "float4_e2m1fn", "int4", "complex64"])
@pytest.mark.parametrize("size", [1025, 2_100_000])
def test_a_large_constant_does_not_travel_as_text(monkeypatch, dtype, size):
    lengths, get_asm = [], modules.ir.Operation.get_asm

    def measured(*args, **kwargs):
        text = get_asm(*args, **kwargs)
        lengths.append(len(text))
        return text

    monkeypatch.setattr(modules.ir.Operation, "get_asm", measured)
    table = np.resize(np.arange(-6, 7).astype(getattr(jnp, dtype)), size)
    assert np.asarray(hlow.jit(lambda: (table, 1))()[0]).tobytes() == table.tobytes()
    assert 0 < max(lengths) < 1000


@pytest.mark.parametrize("dtype", ["bfloat16", "complex64"])
def test_a_large_constant_of_one_value_is_not_taken_for_another(dtype):
    ones, table = np.ones(2000, getattr(jnp, dtype)), (np.arange(2000) % 7).astype(getattr(jnp, dtype))
    assert [np.asarray(x).tolist() for x in hlow.jit(lambda: (ones, table))()] == [ones.tolist(), table.tolist()]


def test_results_are_on_hlow_when_their_sharding_is_left_open():
    assert on_hlow(hlow.jit(jnp.negative, out_shardings=None)(X))


def test_a_callable_with_an_attribute_named_trace_is_not_taken_for_a_jitted_one():
    class Model:
        trace = 3.0

        def __call__(self, x):
            return -x

    assert hlow.compile(hlow.lower(Model(), X))(X)[0].tolist() == (-X).tolist()


@pytest.mark.parametrize("device", ["cpu", "interpreter"])
def test_a_donated_array_is_deleted(device):
    step = hlow.jit(lambda x: x + 1, device=device, donate_argnums=0)
    x = step(X)
    address = x.unsafe_buffer_pointer()
    y = step(x)
    assert x.is_deleted() and (device != "cpu" or y.unsafe_buffer_pointer() == address)
    np.testing.assert_array_equal(y, X + 1 + 1)
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        step(x)


def test_numpy_views_the_array_and_outlasts_it():
    step = hlow.jit(lambda x: x + 1, donate_argnums=0)
    x = step(np.zeros(10_000, np.float32))
    view = np.asarray(x)
    assert view.ctypes.data == x.unsafe_buffer_pointer()
    assert step(x)[0] == 2
    x.delete()
    step(np.full(10_000, 7, np.float32))
    assert (view == 1).all()


@pytest.mark.parametrize("device", ["cpu", "interpreter"])
def test_ordered_effects_keep_their_order(device, capsys):
    seen = []

    @hlow.jit(device=device)
    def count(n):
        def step(i, total):
            io_callback(lambda i: seen.append(int(i)), None, i, ordered=True)
            return total + i

        total = lax.fori_loop(0, n, step, 0)
        jax.debug.print("total {}", total, ordered=True)
        return total

    assert (count(3), count(2)) == (3, 1)
    jax.effects_barrier()
    assert seen == [0, 1, 2, 0, 1] and capsys.readouterr().out == "total 3\ntotal 1\n"


def test_a_function_with_no_results_runs_on_hlow_too():
    seen = []
    with pytest.raises(hlow.ArgumentError, match="threads"):
        hlow.jit(lambda x: jax.debug.callback(seen.append, x), compiler_options={"threads": -1})(1.0)
    hlow.jit(lambda x: jax.debug.callback(seen.append, x + 1))(1.0)
    assert seen == [2]


def test_an_exception_in_a_callback_reaches_the_caller():
    with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError"):
        hlow.jit(lambda x: jax.pure_callback(lambda x: 1 / 0, x, x))(X)


def test_checkify_reports():
    error, _ = hlow.jit(checkify.checkify(lambda x: x[9], errors=checkify.index_checks))(X)
    assert "out-of-bounds" in error.get()


def test_a_pallas_kernel_is_interpreted_with_a_warning():
    from jax.experimental import pallas

    def kernel(x, y):
        y[...] = x[...] * 2

    with pytest.warns(UserWarning, match="interpret mode"):
        np.testing.assert_array_equal(hlow.jit(pallas.pallas_call(kernel, out_shape=X))(X), X * 2)


def test_what_cannot_be_compiled_is_named_with_its_source_line():
    def f(x):
        return jax.ffi.ffi_call("unheard_of", x)(x)

    with pytest.raises(hlow.UnsupportedError, match=rf"unheard_of.*test_jit.py:{f.__code__.co_firstlineno + 1}\)"):
        hlow.jit(f)(X)


@pytest.mark.parametrize("version", ["0.9.2", "0.4.38", "1.0.0.dev1"])
def test_another_release_of_jax_is_refused(monkeypatch, version):
    monkeypatch.setattr(jax, "__version__", version)
    with pytest.raises(hlow.UnsupportedError, match=version):
        internals.check_support()


def test_executables_and_their_callbacks_are_freed():
    def callback(x):
        return x

    watched = weakref.ref(callback)
    assert hlow.jit(lambda x, callback=callback: jax.pure_callback(callback, x, x))(1.0) == 1
    del callback
    for _ in range(2):
        jax.clear_caches()
        gc.collect()
        hlow.jit(lambda x: x)(X)
    assert watched() is None


@pytest.mark.parametrize("device", ["cpu", "interpreter"])
def test_threads_share_arrays(device):
    add = hlow.jit(lambda x, y: x + y, device=device)
    shared = [add(np.zeros(3000, np.int32), i) for i in range(100)]

    def work(n):
        return all((np.asarray(x) == i).all() and (np.asarray(add(x, n)) == i + n).all() for i, x in enumerate(shared))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_lower_uses_no_other_platforms_library():
    assert "cu_" not in str(hlow.lower(jnp.linalg.inv, A))


def test_a_program_that_comes_straight_from_jaxlib_is_compiled():
    x = hlow.jit(jnp.negative)(X)
    code = jax.export.export(jax.jit(jnp.square))(X).mlir_module_serialized
    loaded = backends._platforms[x.device.client]._load_bytecode(code)
    assert hlow.compile(loaded.lowered.module)(X)[0].tolist() == (X * X).tolist() and loaded.native.settings


def test_symbolic_sizes_come_by_way_of_export():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    with pytest.raises(hlow.UnsupportedError, match="mlir_module"):
        hlow.lower(jnp.negative, spec)
    assert hlow.compile(jax.export.export(jax.jit(jnp.negative))(spec).mlir_module())(X)[0].tolist() == (-X).tolist()


def test_lower_keeps_every_argument_and_its_name():
    def f(weights, unused, n):
        return {"y": jax.pure_callback(np.sin, X, weights["w"][n])}

    module = hlow.lower(jax.jit(f, static_argnums=2), {"w": A}, jax.ShapeDtypeStruct((), np.int32), 1)
    run = hlow.compile(module)
    assert [x.name for x in run.inputs] == ["weights['w']", "unused"]
    np.testing.assert_array_equal(run(A, 0)[0], np.sin(A[1]))


@pytest.mark.parametrize("page", ["jax.md", "python-api.md"])
def test_the_manuals_examples_hold(page):
    examples = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs" / page).read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
