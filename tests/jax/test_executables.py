"""A compiled program's text, costs and serialised form."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
from support.processes import run_script

import hlow
from hlow.backends.cpu.backend import Cpu
from hlow.runtime.cache import images
from hlow.system import fingerprint

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

from jax.experimental.serialize_executable import deserialize_and_load, serialize  # noqa: E402

from hlow.jax.internals import executables  # noqa: E402

X = np.arange(128, dtype=np.float32).reshape(16, 8)
PROGRAMS = {
    "dot": lambda x: x @ x.T,
    "transcendental": lambda x: jnp.tanh(x) + jnp.sqrt(x),
    "integers": lambda x: x.astype(int) ** 2,
    "reduce": lambda x: x.sum(0),
    "loop": lambda x: lax.fori_loop(0, 10, lambda i, x: x * x, x),
    "conditional": lambda x: lax.cond(x[0, 0] > 0, lambda: x * x * x, lambda: x + x),
    "sort": lambda x: lax.sort(x.astype(int)),
    "pooling": lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 2), (2, 2), "VALID"),
    "convolution": lambda x: lax.conv(x[None, None], x[:9, :3].reshape(3, 1, 3, 3), (1, 2), "SAME"),
    "transposed": lambda x: lax.conv_transpose(x[None], x[:, :3].reshape(3, 8, 2), (2,), "SAME"),
    "fft": jnp.fft.rfft,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_arithmetic_is_counted_as_xla_counts_it(name):
    wanted, lowered = jax.jit(PROGRAMS[name]).lower(X).cost_analysis(), hlow.jit(PROGRAMS[name]).lower(X)
    for costs in lowered.cost_analysis(), lowered.compile().cost_analysis():
        assert (costs["flops"], costs.get("transcendentals")) == (wanted["flops"], wanted.get("transcendentals"))


@pytest.mark.parametrize("device", ["cpu", "cuda-sim", "interpreter"])
def test_text_and_bytes_are_those_of_the_fused_program(device):
    lowered = hlow.jit(lambda x: jnp.tanh(x) + x, device=device).lower(X)
    compiled, is_fused = lowered.compile(), device != "interpreter"
    assert lowered.cost_analysis()["bytes accessed"] == 5 * X.nbytes
    assert compiled.cost_analysis()["bytes accessed"] == (2 if is_fused else 5) * X.nbytes
    assert "tanh(" in compiled.as_text() and ("fusion(" in compiled.as_text()) == is_fused


def test_what_is_kept_for_these_goes_with_the_function():
    function = hlow.jit(lambda x: x * 3)
    origin = weakref.ref(executables._origins[id(function.lower(X).compile().runtime_executable())])
    del function
    gc.collect()
    assert origin() is None


@pytest.fixture
def compiles(monkeypatch):
    made, image = [], Cpu.image
    monkeypatch.setenv("HLOW_CACHE", "0")
    monkeypatch.setattr(fingerprint, "compiler_digest", lambda: "this hlow")
    monkeypatch.setattr(Cpu, "image", lambda self, compilation: made.append(compilation) or image(self, compilation))
    return made


def test_a_serialised_program_is_loaded_without_compiling(compiles):
    table = np.arange(2048, dtype=np.float32).reshape(8, -1)
    saved = serialize(hlow.jit(lambda x: (x + 1, x @ table), donate_argnums=0).lower(X).compile())
    loaded = deserialize_and_load(*serialize(deserialize_and_load(*saved, backend="hlow")), backend="hlow")
    x = jax.device_put(X, jax.devices("hlow")[0])
    added, product = loaded(x)
    assert x.is_deleted() and np.array_equal(added, X + 1) and np.allclose(product, X @ table)
    assert len(compiles) == 1 and loaded.cost_analysis()["flops"] == X.size + 2 * 16 * table.size


@pytest.mark.parametrize("change", ["hlow", "processor", "option"])
def test_machine_code_that_was_made_for_anything_else_is_not_run(change, compiles, monkeypatch):
    saved, host_target = serialize(hlow.jit(lambda x: x * 2).lower(X).compile()), images.host_target
    if change == "hlow":
        monkeypatch.setattr(fingerprint, "compiler_digest", lambda: "another hlow")
    elif change == "processor":
        monkeypatch.setattr(images, "host_target", lambda cpu: replace(host_target(cpu), processor="another"))
    else:
        monkeypatch.setenv("HLOW_FLUSH_SUBNORMALS", "1")
    assert np.array_equal(deserialize_and_load(*saved, backend="hlow")(X), X * 2) and len(compiles) == 2


def test_options_and_host_calls_survive(compiles):
    saved = serialize(hlow.jit(lambda x: x / x, compiler_options={"trap_nans": True}).lower(X).compile())
    with pytest.raises(jax.errors.JaxRuntimeError, match="made a NaN"):
        deserialize_and_load(*saved, backend="hlow")(X)
    assert len(compiles) == 1


def test_what_cannot_be_saved_or_loaded_is_an_error():
    with pytest.raises(hlow.UnsupportedError, match="calls back into Python"):
        serialize(hlow.jit(lambda x: jax.debug.print("{}", x)).lower(1).compile())
    device = jax.devices("hlow")[0]
    ours, xlas = (jit(abs).lower(X).compile().runtime_executable().serialize() for jit in (hlow.jit, jax.jit))
    for data in xlas, ours[:-1], b"":
        with pytest.raises(hlow.ArgumentError, match="not an executable that hlow serialised"):
            device.client.deserialize_executable(data, [device])


@pytest.mark.parametrize("form", ["text", "portable"])
def test_a_program_that_is_given_to_the_client_is_like_any_other(form):
    exported, device = jax.export.export(jax.jit(jnp.square))(X), jax.devices("hlow")[0]
    code = exported.mlir_module() if form == "text" else exported.mlir_module_serialized
    compiled = device.client.compile_and_load(code, [device])
    loaded = device.client.deserialize_executable(compiled.serialize(), [device])
    assert np.array_equal(loaded.execute([jax.device_put(X, device)])[0], X * X)
    assert "multiply" in loaded.get_hlo_text()


def test_a_program_for_several_devices_or_for_the_second():
    script = """
        import jax, numpy as np
        from jax.experimental.serialize_executable import deserialize_and_load, serialize

        mesh = jax.make_mesh((2,), "i")
        x = jax.device_put(np.arange(4.0), jax.NamedSharding(mesh, jax.P("i")))
        y = jax.device_put(np.arange(4.0), jax.devices()[1])
        total = jax.shard_map(lambda x: jax.lax.psum(x * x, "i"), mesh=mesh, out_specs=jax.P())
        for function, argument in (total, x), (lambda y: -y, y):
            lowered = jax.jit(function).lower(argument)
            loaded = deserialize_and_load(*serialize(lowered.compile()))
            result = loaded(argument)
            print(result.sum(), sorted(d.id for d in result.devices()), loaded.as_text()[:9])
            print(loaded.cost_analysis()["flops"], lowered.cost_analysis()["flops"])
    """
    printed = run_script(script, JAX_PLATFORMS="hlow", JAX_NUM_CPU_DEVICES="2").splitlines()
    assert printed == ["14.0 [0, 1] HloModule", "4.0 4.0", "-6.0 [1] HloModule", "4.0 4.0"]


def test_jaxs_persistent_cache_is_shared_with_xla_and_never_mixed_up(tmp_path):
    script = """
        import jax, hlow, numpy as np

        events = []
        jax.monitoring.register_event_listener(events.append)
        for jit in jax.jit, hlow.jit:
            y = jit(lambda x: x * 2)(np.float32(2))
            print(y, "hlow" in y.device.device_kind, events.count("/jax/compilation_cache/cache_hits"))
    """
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_RAISE_PERSISTENT_CACHE_ERRORS": "1"}
    settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    assert run_script(script, JAX_PLATFORMS="cpu", **settings).splitlines() == ["4.0 False 0", "4.0 True 0"]
    assert run_script(script, JAX_PLATFORMS="cpu", **settings).splitlines() == ["4.0 False 1", "4.0 True 2"]
    for _ in range(2):  # hlow is now called `cpu` too
        printed = run_script(script, JAX_PLATFORMS="hlow", **settings)
    assert printed.splitlines() == ["4.0 True 1", "4.0 True 2"]


def test_a_value_that_is_sunk_is_computed():
    sunk = hlow.jit(lambda x: (lax.dce_sink(jnp.sin(x), prevent_mlir_dce=True), -x)[1]).lower(X).compile()
    assert "sine" in sunk.as_text() and np.array_equal(sunk(X), -X)


@pytest.mark.parametrize("jit", [hlow.jit, jax.jit])
def test_an_executable_knows_where_it_was_compiled(jit):
    executable = jit(lambda x: x * 17).lower(X).compile().runtime_executable()
    assert "test_an_executable_knows_where_it_was_compiled" in str(executable.traceback)
