"""Every kind of thunk, and `hlow.Array`: in the simulator, and on a real GPU where there is one."""

import ctypes
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support.gpu_programs import CASES, Case, check

import hlow
from hlow.backends.gpu.backend import BACKEND
from hlow.runtime.custom_calls.status import export_setters

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif("cuda:0" not in hlow.devices(), reason="needs an NVIDIA GPU")]
on_both = pytest.mark.parametrize("device", ["cuda-sim", pytest.param("cuda", marks=needs_gpu)])
on_cuda = pytest.mark.parametrize("device", [pytest.param("cuda:0", marks=needs_gpu)])

X = np.arange(6, dtype=np.float32).reshape(2, 3)
StreamCall = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
)


def program(body):
    return Case(body, set()).text


@on_both
@pytest.mark.parametrize("choice", [-1, 0, 1, 7])
def test_loops_and_branches(device, choice):
    from jax import lax

    def f(x, choice):
        x, y = lax.fori_loop(0, 5, lambda i, pair: (pair[1] + i, pair[0]), (x, -x))
        x = lax.while_loop(lambda x: x.sum() < 1000, lambda x: 2 * abs(x), x)
        return lax.switch(choice, [lambda: x + y, lambda: x * y, lambda: y])

    module = hlow.lower(f, X, np.int32(choice))
    np.testing.assert_array_equal(*(hlow.compile(module, on)(X, choice)[0] for on in (device, "interpreter")))


@on_both
def test_feeds(device):
    run = hlow.compile(
        program("""t = token[] after-all(); i = (f32[2,3], token[]) infeed(t)
        x = f32[2,3] get-tuple-element(i), index=0
        u = token[] get-tuple-element(i), index=1; y = f32[2,3] multiply(x, x); ROOT o = token[] outfeed(y, u)"""),
        device,
    )
    run.infeed.put(X)
    run()
    np.testing.assert_array_equal(run.outfeed.get(), X * X)


@on_both
def test_a_python_custom_call_runs_on_the_host(device):
    hlow.register_custom_call("conjugate", np.conj, device=device)
    text = program('x = c64[2,3] parameter(0); ROOT y = c64[2,3] custom-call(x), custom_call_target="conjugate"')
    np.testing.assert_array_equal(hlow.compile(text, device)(X * 1j)[0], X * -1j)


@on_cuda
def test_jit_keeps_its_arrays_on_the_gpu(device):
    f = hlow.jit(lambda x: (x @ x.T).cumsum(0), device=device)
    y = f(f(X).block_until_ready())
    want = (X @ X.T).cumsum(0)
    np.testing.assert_array_equal(y, (want @ want.T).cumsum(0))


@on_cuda
def test_arrays_pass_to_and_from_another_library(device):
    cupy = pytest.importorskip("cupy")
    run = hlow.compile(program("x = f32[3,2] parameter(0); ROOT y = f32[3,2] multiply(x, x)"), device)
    (y,) = run(cupy.asarray(X).T)
    for shared in (cupy.from_dlpack(y), cupy.asarray(y)):
        np.testing.assert_array_equal(shared.get(), X.T**2)
    interface = SimpleNamespace(__cuda_array_interface__=y.__cuda_array_interface__)
    np.testing.assert_array_equal(run(interface)[0], X.T**4)


def floats_at(address):
    return np.ctypeslib.as_array((ctypes.c_float * 6).from_address(address))


def test_a_stream_call_sees_device_memory_in_its_layouts_with_its_aliases():
    seen = {}

    @StreamCall
    def call(stream, buffers, opaque, length, status):
        seen.update(first=floats_at(buffers[0]).tolist(), token=buffers[1], opaque=ctypes.string_at(opaque, length))
        seen.update(aliased=buffers[2] == buffers[4])
        floats_at(buffers[3])[:] = range(6)
        floats_at(buffers[4])[:] += 10

    hlow.register_custom_call("streamed", call, device="cuda-sim", convention="stream")
    text = program("""x = f32[2,3] parameter(0); t = token[] after-all()
        ROOT y = (f32[2,3]{0,1}, f32[2,3]) custom-call(x, t, x), custom_call_target="streamed",
          operand_layout_constraints={f32[2,3]{0,1}, token[], f32[2,3]{1,0}}, backend_config="a\\000b",
          output_to_operand_aliasing={{1}: (2, {})}""")
    x = hlow.device_put(X, "cuda-sim")
    by_columns, added = hlow.compile(text, "cuda-sim")(x)
    assert seen == {"first": X.T.ravel().tolist(), "token": None, "opaque": b"a\0b", "aliased": True}
    np.testing.assert_array_equal(by_columns, np.arange(6).reshape(3, 2).T)
    np.testing.assert_array_equal(added, X + 10)
    np.testing.assert_array_equal(x, X)


def test_a_stream_call_with_no_results_is_made_and_may_take_one_array_twice():
    seen = []
    call = StreamCall(lambda stream, buffers, *_: seen.extend(floats_at(buffers[i]).tolist() for i in (0, 1)))
    hlow.register_custom_call("watching", call, device="cuda-sim", convention="stream")
    text = program("""x = f32[2,3] parameter(0)
        c = () custom-call(x, x), custom_call_target="watching", custom_call_has_side_effect=true,
          operand_layout_constraints={f32[2,3]{0,1}, f32[2,3]{0,1}}
        ROOT y = f32[2,3] negate(x)""")
    hlow.compile(text, "cuda-sim")(X)
    assert seen == [X.T.ravel().tolist()] * 2


def test_a_stream_call_can_fail():
    export_setters()
    fail = ctypes.CDLL(None).XlaCustomCallStatusSetFailure
    call = StreamCall(lambda *arguments: fail(ctypes.c_void_p(arguments[4]), b"no luck", ctypes.c_size_t(7)))
    hlow.register_custom_call("failing", call, device="cuda-sim", convention="stream")
    with pytest.raises(hlow.ExecutionError, match='the custom call "failing" failed: no luck'):
        hlow.compile(program('ROOT y = f32[] custom-call(), custom_call_target="failing"'), "cuda-sim")()
    with pytest.raises(hlow.ArgumentError, match='"stream" needs the device'):
        hlow.register_custom_call("failing", call, convention="stream")


@on_both
def test_the_random_state_lasts_from_call_to_call(device):
    runs = [hlow.compile(CASES["random state"].text, on) for on in (device, "interpreter")]
    for _ in range(3):
        np.testing.assert_array_equal(*(run() for run in runs))


@on_both
def test_a_result_of_dynamic_size_comes_back_at_that_size(device):
    body = """x = f32[<=4,3] parameter(0); n = s32[] parameter(1); y = f32[<=4,3] multiply(x, x)
        ROOT z = f32[<=4,<=3] set-dimension-size(y, n), dimensions={1}"""
    run = hlow.compile(program(body), device)
    np.testing.assert_array_equal(run(hlow.device_put(X, device), 2)[0], (X * X)[:, :2])
    with pytest.raises(hlow.ExecutionError):
        run(X, 4)


SUM = program("x = f32[2,3] parameter(0); y = f32[2,3] parameter(1); ROOT z = f32[2,3] add(x, y)")


@on_both
def test_only_a_donated_array_is_overwritten(device):
    x, y = (hlow.device_put(X, device) for _ in range(2))
    (kept,) = hlow.compile(SUM)(x, y)
    (twice,) = hlow.compile(SUM, donate=0)(x, x)
    assert kept.hlow_device == x.hlow_device
    np.testing.assert_array_equal([kept, twice, x], [2 * X, 2 * X, X])
    (reused,) = hlow.compile(SUM, donate=0)(x, y)
    np.testing.assert_array_equal([reused, x, y], [2 * X, 2 * X, X])


@on_both
def test_an_array_describes_itself_and_is_checked_as_an_argument(device):
    x = hlow.device_put(X.T, device).block_until_ready()
    assert (x.shape, x.dtype, x.ndim, x.size, x.nbytes) == ((3, 2), np.float32, 2, 6, 24)
    assert repr(x).startswith(f"<hlow.Array float32[3,2] on {device}")
    with pytest.raises(hlow.ArgumentError, match=r"must be float32\[2,3\], not float32\[3,2\]"):
        hlow.compile(SUM, device)(x, X)


@pytest.mark.parametrize("dtype", [np.float32, np.bool_, np.complex128, np.int8, np.float16])
def test_numpy_reads_a_simulated_array_through_dlpack_with_no_copy(dtype):
    x = hlow.device_put(X.astype(dtype), "cuda-sim")
    shared, again, copied = np.from_dlpack(x), np.from_dlpack(x), np.from_dlpack(x, copy=True)
    del x
    assert np.shares_memory(shared, again) and not np.shares_memory(shared, copied)
    np.testing.assert_array_equal(shared, X.astype(dtype), strict=True)


def test_the_simulator_survives_running_out_of_memory():
    run = hlow.compile(program("ROOT y = s32[1000000000,100000] iota(), iota_dimension=0"), "cuda-sim")
    with pytest.raises(hlow.DeviceError, match="out of memory"):
        run()
    np.testing.assert_array_equal(hlow.compile(SUM, "cuda-sim")(X, X)[0], 2 * X)


@on_both
def test_threads_may_call_at_once(device):
    run = hlow.compile(CASES["rows in two stages"].text, device)
    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(lambda n: np.asarray(run(np.full((3, 70001), n, np.float32))[0])[0], range(8)))
    assert totals == [3 + 70001 * n for n in range(8)]


@on_cuda
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_on_a_real_gpu(device, name):
    check(CASES[name], BACKEND.driver_of(device))


@on_cuda
def test_compute_sanitizer_finds_nothing(device):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer, from the CUDA toolkit")
    tests = [sys.executable, "-m", "pytest", "-q", f"{__file__}::test_a_kernel_on_a_real_gpu"]
    for tool in ("memcheck", "racecheck", "synccheck"):
        subprocess.run(["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *tests], check=True)
