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
    type_id, type_info = (pycapsule(ctypes.c_void_p(f())) for f in (library.number_type_id, library.number_type_info))
    number = "number", {"type_id": type_id, "type_info": type_info}
    if os.environ["STARTS_FIRST"] == "xla":
        register_ffi_type(*number)
        jax.devices()
    register_ffi_target("describe", pycapsule(library.describe))
    register_ffi_target("negate", pycapsule(library.untyped_negate), api_version=0)
    if os.environ["STARTS_FIRST"]:
        jax.devices("hlow")
    if os.environ["STARTS_FIRST"] != "xla":
        register_ffi_type(*number)
    register_ffi_target("count", {"instantiate": pycapsule(library.instantiate), "execute": pycapsule(library.count)})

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
    else:
        from hlow.jax.internals.backends import xla_cpu_client

        xla_cpu_client()  # it takes what has waited, as under `hlow check`
        report(jit)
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


@pytest.mark.parametrize(
    ("platforms", "starts_first"), [("hlow", ""), ("hlow", "hlow"), ("cpu", ""), ("cpu", "hlow"), ("cpu", "xla")]
)
def test_handlers_are_found_whenever_they_are_registered_and_do_as_on_xla(tmp_path_factory, platforms, starts_first):
    library = str(built_handlers(tmp_path_factory))
    printed = run_script(SCRIPT, JAX_PLATFORMS=platforms, LIBRARY=library, STARTS_FIRST=starts_first)
    assert printed.splitlines() == REPORT * 2 + ["True"]


def test_a_state_that_only_xla_was_given_is_an_error_that_says_what_to_do(tmp_path_factory):
    script = """
        import ctypes, os, jax, hlow, numpy as np
        from jax.ffi import ffi_call, pycapsule, register_ffi_target, register_ffi_type

        library = ctypes.CDLL(os.environ["LIBRARY"])
        library.number_type_id.restype = library.number_type_info.restype = ctypes.c_void_p
        kind = {k: pycapsule(ctypes.c_void_p(getattr(library, f"number_{k}")())) for k in ("type_id", "type_info")}
        jax.devices()
        register_ffi_type("number", kind)
        register_ffi_target("count", dict(instantiate=pycapsule(library.instantiate), execute=pycapsule(library.count)))
        try:
            hlow.jit(lambda: ffi_call("count", np.int32(0))(start=np.int32(5)))().block_until_ready()
        except Exception as error:
            print(error)
    """
    printed = run_script(script, JAX_PLATFORMS="cpu", LIBRARY=str(built_handlers(tmp_path_factory)))
    assert 'call jax.devices("hlow") before' in printed


def test_a_trace_leaves_a_handler_its_state(tmp_path_factory):
    script = """
        import ctypes, os, jax, numpy as np
        from jax.ffi import ffi_call, pycapsule, register_ffi_target, register_ffi_type

        library = ctypes.CDLL(os.environ["LIBRARY"])
        library.number_type_id.restype = library.number_type_info.restype = ctypes.c_void_p
        kind = {k: pycapsule(ctypes.c_void_p(getattr(library, f"number_{k}")())) for k in ("type_id", "type_info")}
        register_ffi_type("number", kind)
        register_ffi_target("count", dict(instantiate=pycapsule(library.instantiate), execute=pycapsule(library.count)))
        count = jax.jit(lambda: ffi_call("count", np.int32(0))(start=np.int32(5)))
        first = int(count())
        with jax.profiler.trace(os.environ["TRACE"]):
            second = int(count())
        print(second - first, int(count()) - second)
    """
    library, trace = built_handlers(tmp_path_factory), tmp_path_factory.mktemp("trace")
    assert run_script(script, JAX_PLATFORMS="hlow", LIBRARY=str(library), TRACE=str(trace)).split() == ["1", "1"]


def test_a_process_that_never_asks_for_hlow_keeps_jaxlib_as_it_is():
    script = """
        import sys, jax
        from jaxlib import xla_client as xla

        before = dict(vars(xla))
        jax.jit(abs)(1.0)
        print([name for name, value in before.items() if getattr(xla, name) is not value])
        print(xla._custom_callback_handler["Host"] is xla._xla.register_custom_call_target)
        print(xla._custom_type_id_handler["Host"] is xla._xla.register_custom_type)
        print(*sorted(name for name in sys.modules if name.startswith("hlow.")))
    """
    modules = "hlow.errors hlow.jax hlow.jax.internals hlow.system hlow.system.installation hlow.system.launcher"
    assert run_script(script).splitlines() == ["[]", "True", "True", modules]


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
