"""A JAX program that the cache knows is not parsed, and yet behaves as if it had been."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compiler
from jax.experimental import io_callback
from jaxlib import xla_client
from support.processes import run_script

import hlow
import hlow.frontends.text
from hlow.jax import platforms
from hlow.jax.envelopes import Envelopes
from hlow.system import fingerprint, store

X = np.arange(4, dtype=np.float32)


@pytest.fixture
def parses(tmp_path, monkeypatch):
    """Turns the cache on, and lists the texts that are parsed all the same."""
    monkeypatch.setenv("HLOW_CACHE", "on")
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fingerprint, "compiler_digest", lambda: "this code")
    # Far from where their numbers gain a digit, which is a miss.
    monkeypatch.setattr("hlow.jax.modules._numbers", iter(range(100_000, 200_000)))
    seen, parse = [], hlow.frontends.text.parse_mlir
    monkeypatch.setattr(
        hlow.frontends.text, "parse_mlir", lambda *args, **kwargs: seen.append(args) or parse(*args, **kwargs)
    )
    return seen


def afresh(function, **arguments):
    """JAX itself has never seen it."""
    return hlow.jit(lambda *args: function(*args), device="cpu", **arguments)


def test_a_hit_needs_no_parser_and_no_stub(parses, monkeypatch):
    assert afresh(lambda x: (x * 2, x.sum()))(X)[1].item() == 6
    monkeypatch.setattr(platforms, "stub_module", None)
    doubled, total = afresh(lambda y: (y * 2, y.sum()))(X)  # from another line
    assert (doubled.tolist(), total.item(), len(parses)) == ([0, 2, 4, 6], 6, 1)


def test_an_envelope_that_jaxlib_refuses_is_done_without(parses, monkeypatch):
    monkeypatch.setattr(Envelopes, "written_for", lambda *_: b"\x7fnot jaxlib's")
    assert [afresh(jnp.negative)(X).tolist() for _ in range(2)] == [(-X).tolist()] * 2 and len(parses) == 1


def test_a_hit_is_parsed_for_whatever_needs_its_instructions(parses):
    first, second = (afresh(jnp.tanh).lower(X).compile() for _ in range(2))
    assert len(parses) == 1 and str(first.memory_analysis()) == str(second.memory_analysis())
    assert (first.as_text(), first.cost_analysis()) == (second.as_text(), second.cost_analysis())


@pytest.mark.parametrize("size", [4, 50_000])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64, jnp.bfloat16, np.bool_])
def test_one_element_of_a_constant_tells_programs_apart(parses, size, dtype):
    indices, texts = np.arange(4), set()
    for place in 1, 2, 1:
        table = (np.arange(size) == place).astype(dtype)
        function = afresh(lambda i, table=table: jnp.asarray(table)[i])
        np.testing.assert_array_equal(function(indices), table[:4])
        texts.add(function.lower(indices).as_text())
    assert len(parses) == len(texts)  # two; but one where newer JAX makes a large constant an argument


def test_options_the_environment_and_donation_are_in_the_key(parses, monkeypatch):
    tiny, device = np.full(4, 1e-40, np.float32), jax.devices("hlow")[0]
    for _ in range(2):
        x = jax.device_put(tiny, device)
        assert np.asarray(afresh(lambda x: x * 2)(x)).all() and not x.is_deleted()
        assert not np.asarray(afresh(lambda x: x * 2, compiler_options={"flush_subnormals": True})(x)).any()
        with monkeypatch.context() as patch:
            patch.setenv("HLOW_FLUSH_SUBNORMALS", "1")
            assert not np.asarray(afresh(lambda x: x * 2)(x)).any()
        address = x.unsafe_buffer_pointer()
        assert afresh(lambda x: x * 2, donate_argnums=0)(x).unsafe_buffer_pointer() == address and x.is_deleted()
    assert len(parses) == 3


def test_each_hit_calls_its_own_callbacks(parses):
    heard = []

    def program(factor):
        def function(x):
            io_callback(lambda x: heard.append(factor), None, x, ordered=True)
            return jax.pure_callback(lambda x: np.asarray(x) * factor, jax.typeof(x), x)

        return afresh(function).lower(X).compile()

    programs = [program(2), program(3), program(4)]
    assert len(parses) == 1 and [each(X)[1].item() for each in programs] == [2, 3, 4]
    jax.effects_barrier()
    assert heard == [2, 3, 4]


def test_a_module_without_its_callbacks_does_not_get_another_programs(parses, monkeypatch):
    monkeypatch.setattr("hlow.jax.modules._numbers", iter(range(10)))
    lowered = afresh(lambda x: jax.pure_callback(np.negative, jax.typeof(x), x)).lower(X)
    compiled = lowered.compile()
    executable = compiled.runtime_executable()
    devices, options = xla_client.DeviceList(tuple(executable.local_devices())), compiler.get_compile_options(1, 1)
    with pytest.raises(hlow.UnsupportedError, match="has no target"):
        compiler.backend_compile_and_load(executable.client, lowered.compiler_ir(), devices, options, ())
    assert compiled(X).tolist() == (-X).tolist()


def test_an_error_after_a_hit_points_at_todays_line(parses):
    def fail(x):
        raise ValueError("no")

    def here(x):
        return jax.pure_callback(fail, jax.typeof(x), x)

    def there(x):
        return jax.pure_callback(fail, jax.typeof(x), x)

    for function in here, there:
        line = function.__code__.co_firstlineno + 1
        with pytest.raises(Exception, match=rf"(?s)ValueError: no \(from .*:{line}\).*custom_call @jax_callbacks_"):
            afresh(function)(X).block_until_ready()
    assert len(parses) == 1


def test_trapped_nans_name_their_own_lines(parses):
    def here(x):
        return x / x

    def there(x):
        return x / x

    for function in here, there, here:
        with pytest.raises(Exception, match=rf":{function.__code__.co_firstlineno + 1}\) made a NaN"):
            afresh(function, compiler_options={"trap_nans": True})(X)
    assert len(parses) == 2


def test_damaged_entries_are_made_again(parses):
    afresh(jnp.negative)(X)
    for path in store.files():
        path.write_bytes(path.read_bytes()[:-1])
    assert [afresh(jnp.negative)(X).tolist() for _ in range(2)] == [(-X).tolist()] * 2 and len(parses) == 2


SHARDED = """
    import sys
    import jax, jax.experimental, numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

    jax.config.update("jax_num_cpu_devices", 4)
    x, devices = np.arange(16, dtype=np.float32).reshape(4, 4), np.array(jax.devices())
    for chosen in devices, devices[::-1], devices[2:], devices[:1], devices[3:]:
        for spec in P("i"), P(None, "i"):
            y = jax.jit(lambda x: x @ x + x.sum())(jax.device_put(x, NamedSharding(Mesh(chosen, "i"), spec)))
            assert np.array_equal(y, x @ x + x.sum()) and y.devices() == set(chosen)
            print(y.sharding.spec, [(shard.device.id, shard.index) for shard in y.addressable_shards])
    def ordered(x):
        jax.experimental.io_callback(lambda x: print("heard", x.sum()), None, x, ordered=True)
        return x + 1

    jax.jit(ordered)(jax.device_put(x, NamedSharding(Mesh(devices, "i"), P("i"))))
    jax.effects_barrier()
    print([name for name in ("frontends", "passes.normalise", "codegen") if f"hlow.{name}" in sys.modules])

    def inspected(x):
        jax.debug.inspect_array_sharding(x, callback=lambda sharding: print("inspected"))
        return x + 1

    jax.jit(inspected)(jax.device_put(x, NamedSharding(Mesh(devices, "i"), P("i"))))
"""


def test_a_second_process_runs_sharded_programs_without_the_compiler(tmp_path):
    variables = {"JAX_PLATFORMS": "hlow", "HLOW_CACHE": "on", "HLOW_CACHE_DIR": str(tmp_path)}
    first, second = (run_script(SHARDED, **variables).splitlines() for _ in range(2))
    assert first[:-2] == second[:-2] and len(first) == 13 and first[-3] == "heard 120.0"
    assert first[-1] == second[-1] == "inspected" and second[-2] == "[]" != first[-2]
