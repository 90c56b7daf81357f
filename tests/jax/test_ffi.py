"""Handlers that are registered through JAX, and buffer callbacks."""

import numpy as np
import pytest
from support.ffi import built_handlers
from support.processes import run_script

import hlow

jax = pytest.importorskip("jax")

from jax.experimental.buffer_callback import ExecutionStage, buffer_callback  # noqa: E402

SCRIPT = """
    import ctypes, os, jax, hlow, numpy as np
    from jax.ffi import ffi_call, pycapsule, register_ffi_target, register_ffi_type

    library, jit = ctypes.CDLL(os.environ["LIBRARY"]), hlow.jit if os.environ["JAX_PLATFORMS"] == "cpu" else jax.jit
    library.last_description.restype = ctypes.c_char_p
    library.number_type_id.restype = library.number_type_info.restype = ctypes.c_void_p
    x = np.float32([[1, 2], [3, 4]])

    register_ffi_target("scale", pycapsule(library.scale))
    if os.environ["STARTS_FIRST"]:
        jit(abs)(x)
    type_id, type_info = (pycapsule(ctypes.c_void_p(f())) for f in (library.number_type_id, library.number_type_info))
    register_ffi_type("number", {"type_id": type_id, "type_info": type_info})
    register_ffi_target("count", {"instantiate": pycapsule(library.instantiate), "execute": pycapsule(library.count)})
    register_ffi_target("describe", pycapsule(library.describe))
    register_ffi_target("negate", pycapsule(library.untyped_negate), api_version=0)

    def report(jit):
        print(jit(lambda x: ffi_call("scale", x, input_layouts=[(1, 0)])(x, factor=np.float32(2)))(x).tolist())
        count = jit(lambda: ffi_call("count", np.int32(0), has_side_effect=True)(start=np.int32(5)))
        print(count(), count())
        print(jit(ffi_call("negate", x[0, 0], custom_call_api_version=1))(x[0, 0]))
        attributes = dict(f64=0.5, s64=2, flag=False, text="é", array=np.arange(2000, dtype=np.int32))
        jit(lambda x: ffi_call("describe", x)(x, **attributes, inner={"f32": np.float32(3)}))(x).block_until_ready()
        print(library.last_description().decode())

    report(jit)
    if jit is hlow.jit:
        report(jax.jit)
    try:
        jit(ffi_call("negate", x))(x)
    except hlow.UnsupportedError as error:
        print('"negate" has no target' in str(error))
"""
REPORT = [
    "[[2.0, 6.0], [4.0, 8.0]]",
    "5 6",
    "-1.0",
    "11[2,2,] -> 11[2,2,] f64=0.5 s64=2 flag=0 text=é array=2000:1997,1998,1999,inner.f32=3",
]


@pytest.mark.parametrize("starts_first", ["", "yes"])
@pytest.mark.parametrize("platforms", ["hlow", "cpu"])
def test_handlers_are_found_whenever_they_are_registered_and_do_as_on_xla(tmp_path_factory, platforms, starts_first):
    library = str(built_handlers(tmp_path_factory))
    printed = run_script(SCRIPT, JAX_PLATFORMS=platforms, LIBRARY=library, STARTS_FIRST=starts_first)
    assert printed.splitlines() == REPORT * (2 if platforms == "cpu" else 1) + ["True"]


def test_each_device_of_a_shard_map_has_its_own_ordinal(tmp_path_factory):
    script = """
        import ctypes, os, jax, numpy as np

        jax.ffi.register_ffi_target("context", jax.ffi.pycapsule(ctypes.CDLL(os.environ["LIBRARY"]).context))
        call = jax.ffi.ffi_call("context", jax.ShapeDtypeStruct((1, 4), np.int32))
        mesh = jax.sharding.Mesh(jax.devices(), "i")
        run = jax.jit(jax.shard_map(call, mesh=mesh, in_specs=(), out_specs=jax.P("i"), check_vma=False))
        print(np.asarray(run())[:, 1])
    """
    library = str(built_handlers(tmp_path_factory))
    assert run_script(script, JAX_PLATFORMS="hlow", JAX_NUM_CPU_DEVICES="3", LIBRARY=library).strip() == "[0 1 2]"


@pytest.mark.parametrize("device", ["cpu", "interpreter", "cuda-sim"])
def test_a_buffer_callback_works_in_place(device):
    def add(context, out, x, *, step):
        assert context.stage == ExecutionStage.EXECUTE and (out.shape, out.dtype, out.ndim) == ((3,), np.float32, 1)
        assert out.writeable and not x.writeable and not np.asarray(x).flags.writeable
        assert np.asarray(out).ctypes.data == np.from_dlpack(x).ctypes.data
        np.asarray(out)[...] += np.asarray(step)

    def thrice(x):
        call = buffer_callback(add, x, input_output_aliases={0: 0})
        return jax.lax.fori_loop(0, 3, lambda i, y: call(y, step=x[2]), x)

    x = np.float32([0, 1, 2])
    assert (hlow.jit(thrice, device=device)(x).tolist(), x.tolist()) == ([6, 7, 8], [0, 1, 2])


def test_a_buffer_callbacks_error_reaches_the_caller():
    call = buffer_callback(lambda context, out: context.stream, np.float32(0))
    with pytest.raises(jax.errors.JaxRuntimeError, match="there is no stream"):
        hlow.jit(call)().block_until_ready()
