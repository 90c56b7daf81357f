"""DLPack, kinds of memory, and layouts."""

import gc
import os
import weakref
from pathlib import Path

import numpy as np
import pytest
from support.processes import run_script

import hlow

jax = pytest.importorskip("jax")

from jax.experimental.layout import Format, Layout, with_layout_constraint  # noqa: E402

X = np.arange(24, dtype=np.float32).reshape(4, 6)
increment = jax.jit(lambda x: x + 1, donate_argnums=0)


@pytest.fixture(params=["cpu", "cuda-sim", "interpreter"])
def device(request):
    return hlow.jit(lambda: 0, device=request.param)().device


@pytest.fixture
def cpu():
    return jax.devices("hlow")[0]


def in_memory(device, kind):
    return jax.sharding.NamedSharding(jax.sharding.Mesh([device], "i"), jax.P(), memory_kind=kind)


def give(array, device, copy=None):
    """What `from_dlpack` does, but not only for the device of `cpu`, which here is XLA's."""
    from jaxlib import _jax

    return _jax.dlpack_managed_tensor_to_buffer(array.__dlpack__(), device, None, copy)


def test_an_exported_array_is_the_same_memory_and_outlasts_deletion_and_donation(device):
    x = jax.device_put(X, device) + 0
    view = np.from_dlpack(x)
    assert view.ctypes.data == x.unsafe_buffer_pointer() and not view.flags.writeable
    assert np.from_dlpack(x, copy=True).ctypes.data != view.ctypes.data
    np.testing.assert_array_equal(increment(x), X + 1)
    x.delete()
    del x
    gc.collect()
    [jax.device_put(X * 0, device) for _ in range(8)]
    np.testing.assert_array_equal(view, X)


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float8_e4m3fn", "complex64"])
@pytest.mark.parametrize("cut", [np.s_[:], np.s_[:0], np.s_[1, 1]])
def test_types_and_shapes_pass_both_ways(cpu, dtype, cut):
    x = X[cut].astype(getattr(jax.numpy, dtype))
    for y in jax.numpy.from_dlpack(jax.device_put(x, cpu)), give(jax.numpy.array(x), cpu):
        assert y.dtype == x.dtype and np.array_equal(y, x)


def test_an_imported_array_is_viewed_never_overwritten_and_let_go(device):
    x = X.copy()
    y, alive = give(x, device, copy=False), weakref.ref(x)
    assert y.unsafe_buffer_pointer() == x.ctypes.data != give(x, device, copy=True).unsafe_buffer_pointer()
    np.testing.assert_array_equal(increment(give(x, device)), X + 1)
    np.testing.assert_array_equal(x, X)
    del x
    gc.collect()
    np.testing.assert_array_equal(y * 2, X * 2)
    assert alive() is not None
    del y
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "x", [X.T, X[::-1, ::2], X.ravel()[1:], np.lib.stride_tricks.as_strided(X, (3, 6), (0, 4)), X[:, 2:3]]
)
def test_what_cannot_be_viewed_is_copied_unless_that_is_forbidden(cpu, x):
    np.testing.assert_array_equal(give(x, cpu) + 0, x)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"not row-major|not aligned"):
        give(x, cpu, copy=False)


def test_jax_s_own_import_lands_on_hlow():
    script = """
        import jax.numpy as jnp, numpy as np

        x = np.arange(64, dtype=np.float32)
        for copy in None, False, True:
            y = jnp.from_dlpack(x, copy=copy)
            print(y.device.device_kind, y.unsafe_buffer_pointer() == x.ctypes.data, np.array_equal(x, y))
        try:
            jnp.from_dlpack(x[1:], copy=False)
        except ValueError as error:
            print("requires a copy" in str(error))
    """
    lines = run_script(script, JAX_PLATFORMS="hlow").splitlines()
    assert lines == ["hlow cpu True True", "hlow cpu True True", "hlow cpu False True", "True"]


@pytest.mark.parametrize("kind", ["pinned_host", "unpinned_host"])
def test_arrays_arguments_and_results_are_in_the_memory_asked_for(device, kind):
    host, own = in_memory(device, kind), in_memory(device, "device")
    assert [memory.kind for memory in device.addressable_memories()] == ["device", "pinned_host", "unpinned_host"]
    x = jax.device_put(jax.device_put(X, own), host)
    step = jax.jit(lambda x: (jax.device_put(x, own) + 1,) * 2, out_shardings=(host, own))
    for _ in range(2):
        x, y = step(x)
        assert [each.addressable_data(0).sharding.memory_kind for each in (x, y)] == [kind, "device"]
    assert x.devices() == {device} and np.array_equal(x, X + 2) and np.array_equal(jax.device_put(x, own), y)


def test_formats_are_row_major_and_any_other_is_refused(cpu):
    x = jax.device_put(X, cpu)
    rows, columns, free = (Format(layout, x.sharding) for layout in (Layout((0, 1)), Layout((1, 0)), Layout.AUTO))
    compiled = jax.jit(lambda x: x.T, in_shardings=free, out_shardings=rows).lower(jax.typeof(x)).compile()
    assert compiled.input_formats[0][0] == compiled.output_formats == x.format
    assert x.format.layout.major_to_minor == (0, 1) and np.array_equal(compiled(x), X.T)
    assert np.array_equal(jax.jit(lambda x: with_layout_constraint(x, rows.layout))(x), X)
    for ask in (
        lambda: jax.device_put(x, columns),
        lambda: jax.jit(lambda x: with_layout_constraint(x, columns.layout))(x),
        lambda: jax.jit(lambda x: jax.lax.with_sharding_constraint(x, columns))(x),
        lambda: jax.jit(abs, out_shardings=columns)(x),
        lambda: jax.jit(abs, in_shardings=columns).lower(jax.typeof(x)).compile(),
    ):
        with pytest.raises(hlow.UnsupportedError, match=r"row-major, and the layout \{0,1\}"):
            ask()


def test_a_gpu_is_jax_s_gpu_and_shares_its_own_memory():
    pytest.importorskip("nvmath.bindings", reason="NVIDIA has no bindings for this system")
    script = """
        import jax, jax.extend.backend, jax.numpy as jnp, numpy as np, pytest, hlow
        from hlow.backends.gpu.runtime import dlpack
        from support import mock_gpu

        with mock_gpu.installed(pytest.MonkeyPatch()) as gpu:
            gpu.devices = 2
            X = np.arange(6, dtype=np.float32)
            increment = jax.jit(lambda x: x + 1, donate_argnums=0)
            x = increment(X)
            assert jax.default_backend() == "gpu" and "cuda" in jax.extend.backend.backends()
            assert jax.devices("gpu") == jax.devices("cuda") == jax.devices("hlow") == [x.device]
            assert (str(x.device), x.device.device_kind) == ("cuda:1", "hlow cuda:1")
            assert jax.devices("cpu")[0].device_kind == "hlow cpu"
            assert jax.export.export(increment)(x).call(X).tolist() == x.tolist()

            capsule = x.__dlpack__(stream=77)
            address = dlpack.foreign_in(capsule).address
            assert x.__dlpack_device__() == dlpack.device_in(capsule) == (2, 1)
            assert address == x.unsafe_buffer_pointer() == x.__cuda_array_interface__["data"][0]
            assert address != np.asarray(x).ctypes.data
            assert 77 in [call[1] for call in gpu.calls if call[0] == "cuStreamWaitEvent"]
            x = increment(X)
            shared = jnp.from_dlpack(x)
            assert increment(x).tolist() == list(X + 2) and shared.tolist() == list(X + 1)

            theirs = hlow.device_put(X, "cuda:1")
            address = theirs.__cuda_array_interface__["data"][0]
            assert jnp.from_dlpack(theirs).unsafe_buffer_pointer() == address
            assert (copy := jnp.from_dlpack(theirs, copy=True)).unsafe_buffer_pointer() != address
            assert increment(jnp.from_dlpack(theirs)).tolist() == list(X + 1)
            assert np.asarray(theirs).tolist() == copy.tolist() == list(X)

            host = x.sharding.with_memory_kind("pinned_host")
            offloaded = jax.jit(lambda x: x * 2, out_shardings=host)(X)
            assert np.from_dlpack(offloaded).tolist() == list(X * 2)
            assert not hasattr(offloaded, "__cuda_array_interface__")
            print("done", flush=True)
            import os; os._exit(0)  # JAX's caches outlast the mock
    """
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    assert run_script(script, JAX_PLATFORMS="hlow", HLOW_DEVICE="cuda:1", PYTHONPATH=path).strip() == "done"
