"""The `cuda` device, against a mock of NVIDIA's driver and libraries."""

import ctypes
import gc
import importlib
import sys
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from support.gpu_programs import CASES, Case, arguments_for

import hlow
from hlow.backends.gpu import backend
from hlow.backends.gpu.cuda import api
from hlow.backends.gpu.runtime import dlpack

pytest.importorskip("nvmath.bindings", reason="NVIDIA has no bindings for this system")
mock_cuda = importlib.import_module("support.mock_cuda")
pytestmark = pytest.mark.skipif("cuda:0" in hlow.devices(), reason="the mock is for a machine with no GPU")

SQUARE = Case("x = f32[4,6] parameter(0); ROOT y = f32[4,6] multiply(x, x)", set()).text
X = np.arange(24, dtype=np.float32).reshape(4, 6)


def test_with_no_driver_the_error_says_so_and_other_devices_work():
    with pytest.raises(hlow.DeviceError, match=r"no NVIDIA driver was found; install one, or use .*cuda-sim"):
        hlow.compile(SQUARE, "cuda")
    assert "cuda-sim" in hlow.devices()
    np.testing.assert_array_equal(hlow.compile(SQUARE, "cuda-sim")(X)[0], X * X)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    api.bindings.cache_clear()
    with pytest.raises(hlow.DeviceError, match=r'pip install "\.\[cuda\]"'):
        hlow.device_put(X, "cuda")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda gpu: gpu.failures.update(cuInit="NO_DEVICE"), "finds no GPU; check CUDA_VISIBLE_DEVICES"),
        (lambda gpu: gpu.failures.update(cuInit="SYSTEM_DRIVER_MISMATCH"), "cannot start .*SYSTEM_DRIVER_MISMATCH"),
        (lambda gpu: setattr(gpu, "version", 11080), "is for CUDA 11; hlow needs one for CUDA 12"),
        (lambda gpu: gpu.attributes.update(COMPUTE_CAPABILITY_MAJOR=7), "is sm_70; hlow needs sm_80"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_explained(gpu, spoil, message):
    spoil(gpu)
    with pytest.raises(hlow.DeviceError, match=message):
        hlow.compile(SQUARE, "cuda")


def test_devices_are_numbered(gpu):
    gpu.devices = 2
    assert {"cuda:0", "cuda:1"} < set(hlow.devices())
    moved = hlow.compile(SQUARE, "cuda:1")(hlow.device_put(X, "cuda"))[0]
    assert moved.hlow_device == "cuda:1" and moved.__dlpack_device__() == (2, 1)
    with pytest.raises(hlow.DeviceError, match="there is no device cuda:2; the last is cuda:1"):
        hlow.compile(SQUARE, "cuda:2")


def test_a_call_queues_its_work_and_reading_waits(gpu):
    run, x = hlow.compile(SQUARE, "cuda"), X.copy()
    (y,) = run(*run(x))
    x[...] = 0
    assert isinstance(y, hlow.Array) and gpu.count("cuLaunchKernel") == 2 and gpu.count("cuStreamSynchronize") == 0
    np.testing.assert_array_equal(y, X**4)
    run(y)
    function, stream = backend.BACKEND.waiter("cuda:0")
    assert gpu.queue and ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t)(function)(stream) == 0 and not gpu.queue


def test_pinned_memory_is_copied_before_a_call_returns(gpu):
    x = X.copy()
    gpu.pinned.add(x.ctypes.data)
    on_device = hlow.compile(SQUARE, "cuda")(x)[0]
    x[...] = 0
    np.testing.assert_array_equal(on_device, X * X)


@pytest.mark.parametrize("name", ["sort of long rows", "group", "random state", "scatter-add"])
def test_kernels_are_launched_with_the_parameters_that_their_ptx_declares(gpu, name):
    module = hlow.parse(CASES[name].text)
    arguments = arguments_for(module)
    for got, want in zip(*(hlow.compile(module, device)(*arguments) for device in ("cuda", "interpreter"))):
        np.testing.assert_array_equal(got, want)


def test_fills_and_copies_need_no_kernel(gpu):
    body = """x = f32[4,6] parameter(0); a = f32[] constant(1.5); b = s8[] constant(0)
        p = f32[999] broadcast(a), dimensions={}; q = s8[999] broadcast(b), dimensions={}
        ROOT r = (f32[4,6], f32[999], s8[999]) tuple(x, p, q)"""
    copy, filled, zeroed = map(np.asarray, hlow.compile(Case(body, set()).text, "cuda")(X))
    assert (copy == X).all() and (filled == 1.5).all() and not zeroed.any()
    assert gpu.count("cuMemsetD32Async") == gpu.count("cuMemsetD8Async") == 1 and not gpu.modules


def test_memory_and_code_are_given_back(gpu):
    hlow.compile(SQUARE, "cuda")(X)
    gc.collect()
    hlow.device_put(X[:0], "cuda").block_until_ready()
    assert len(gpu.memory) == 1 and not gpu.modules


def test_running_out_of_memory_is_explained_and_survived(gpu):
    big = np.zeros(gpu.capacity * 2 // 3, np.uint8)
    kept = hlow.device_put(big, "cuda")
    with pytest.raises(hlow.DeviceError, match=f"cuda:0 is out of memory: .* of {gpu.capacity:,} are free"):
        hlow.device_put(big, "cuda")
    del kept
    assert hlow.device_put(big, "cuda").shape == big.shape


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("call", ["cuLaunchKernel", "cuMemcpyHtoDAsync", "cuStreamSynchronize", "cuStreamCreate"])
def test_a_failure_is_reported_with_its_call(gpu, call):
    gpu.failures[call] = "ILLEGAL_ADDRESS"
    with pytest.raises(hlow.ExecutionError, match=f"{call} failed with CUDA_ERROR_ILLEGAL_ADDRESS"):
        np.asarray(hlow.compile(SQUARE, "cuda")(X)[0])


class Foreign:
    """Another library's array, on top of one of hlow's."""

    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream):
        self.streams.append(stream)
        return self.array.__dlpack__(stream=stream)


def test_dlpack_is_taken_with_no_copy_and_held_until_the_work_is_done(gpu):
    run, x = hlow.compile(SQUARE, "cuda", donate=0), Foreign(hlow.device_put(X, "cuda"))
    np.testing.assert_array_equal(run(x)[0], X * X)
    np.testing.assert_array_equal(x.array, X, "another library's memory is never overwritten")
    copies, alive = gpu.count("cuMemcpyDtoDAsync"), weakref.ref(x.array)
    run = hlow.compile(SQUARE, "cuda")
    (y,) = run(x)
    assert x.streams[-1] == y.__cuda_array_interface__["stream"] and gpu.count("cuMemcpyDtoDAsync") == copies
    del x
    assert alive() is not None
    np.testing.assert_array_equal(y, X * X)
    assert alive() is None and gpu.count("cuMemcpyHtoDAsync") == 3  # the argument, and each program's random counter


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_dlpack_gives_the_same_memory_and_orders_the_streams(gpu, version):
    x = hlow.device_put(X.astype(ml_dtypes.bfloat16), "cuda")
    capsule = x.__dlpack__(stream=77, max_version=version)
    tensor = dlpack._tensor_in(capsule)
    assert tensor.data == x.__cuda_array_interface__["data"][0]
    assert (tensor.device[:], tensor.code, tensor.bits, tensor.dims[: tensor.rank]) == ([2, 0], 4, 16, [4, 6])
    assert [call[1] for call in gpu.calls if call[0] == "cuStreamWaitEvent"] == [77]
    np.testing.assert_array_equal(np.from_dlpack(hlow.device_put(X, "cuda"), device="cpu"), X)


@pytest.mark.parametrize("cut", [np.s_[1:, :6], np.s_[3::-1, ::2], np.s_[:4, 3:9]])
def test_a_cuda_array_may_have_any_strides_and_alignment(gpu, cut):
    whole = np.arange(5 * 11, dtype=np.float32).reshape(5, 11)
    owner, part = hlow.device_put(whole, "cuda"), whole[cut]
    start = owner.__cuda_array_interface__["data"][0] + part.ctypes.data - whole.ctypes.data
    interface = {**part.__array_interface__, "data": (start, False), "stream": 55}
    (y,) = hlow.compile(SQUARE, "cuda")(SimpleNamespace(__cuda_array_interface__=interface))
    np.testing.assert_array_equal(y, part * part)
    assert 55 in [call[2] for call in gpu.calls if call[0] == "cuEventRecord"]


@pytest.mark.parametrize(
    ("change", "device", "message"),
    [
        ({"typestr": "what"}, "cuda", "has a faulty __cuda_array_interface__"),
        ({"data": ()}, "cuda", "has a faulty __cuda_array_interface__"),
        ({"data": (X.ctypes.data, False)}, "cuda", "is not in the memory of cuda:0"),
        ({}, "cuda:1", "is not in the memory of cuda:1"),
        ({"typestr": ">f4"}, "cuda", "the machine's byte order"),
        ({"strides": (24, 3)}, "cuda", "strides of whole elements"),
    ],
)
def test_a_cuda_array_that_cannot_be_read_is_refused(gpu, change, device, message):
    gpu.devices, owner = 2, hlow.device_put(X, "cuda")
    with pytest.raises(hlow.ArgumentError, match=message):
        hlow.compile(SQUARE, device)(SimpleNamespace(__cuda_array_interface__=owner.__cuda_array_interface__ | change))


def test_what_cannot_be_shared_is_refused(gpu):
    x, run = hlow.device_put(X, "cuda"), hlow.compile(SQUARE, "cuda")
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(x, copy=False)
    with pytest.raises(BufferError, match="cannot be exported"):
        x.__dlpack__(dl_device=(2, 1))
    with pytest.raises(hlow.ArgumentError, match="cannot be shared through DLPack: DLPack packs s4"):
        run(Foreign(hlow.device_put(X.astype(ml_dtypes.int4), "cuda")))
    with pytest.raises(hlow.ArgumentError, match=r"must be float32\[4,6\], not float32\[6,4\]"):
        run(hlow.device_put(X.T, "cuda"))


def test_a_driver_that_compiles_on_one_core_is_served(gpu):
    gpu.version = 12080
    np.testing.assert_array_equal(hlow.compile(SQUARE, "cuda")(X)[0], X * X)


def own_kernel(config):
    body = f"""a = f32[4,6] parameter(0); b = f32[4,6] parameter(1)
        ROOT c = f32[4,6] custom-call(a, b), custom_call_target="__gpu$xla.gpu.ptx", backend_config="{{{config}}}" """
    return Case(body, set()).text


PTX = r"name = \"mine\", kernel_data = \".entry mine(.param .u64 a, .param .u64 c, .param .u64 b) { }\""


def test_a_users_own_ptx_kernel_is_launched_as_it_asks(gpu):
    def mine(addresses, numbers):
        a, c, b = (mock_cuda.view(address, np.float32, 4, 6) for address in addresses)
        c[...] = a - b

    gpu.kernels["mine"] = mine
    run = hlow.compile(
        own_kernel(PTX + ", grid_y = 4, block_x = 6, shared_mem_bytes = 70000, output_indices = [1]"), "cuda"
    )
    np.testing.assert_array_equal(run(X * 3, X)[0], X * 2)
    assert next(call[2:9] for call in gpu.calls if call[0] == "cuLaunchKernel") == (1, 4, 1, 6, 1, 1, 70000)
    assert gpu.count("cuFuncSetAttribute") == 1


@pytest.mark.parametrize(
    ("config", "device", "message"),
    [
        (PTX, "cuda-sim", "cuda-sim cannot run PTX"),
        (PTX.replace(".entry", ""), "cuda", "cannot compile the PTX: .*INVALID_PTX\nline 1; fatal: not PTX"),
        (PTX.replace("mine", "yours", 1), "cuda", "has no kernel 'yours'"),
        (PTX + ", block_x = 0", "cuda", "block_x is a whole number, 1 or more"),
        (PTX + ", output_indices = [3]", "cuda", "output_indices must give 1 distinct places among 3"),
        ("", "cuda", "kernel_data is text"),
    ],
)
def test_a_bad_ptx_call_is_refused_while_compiling(gpu, config, device, message):
    with pytest.raises(hlow.HlowError, match=f"<text>:.*{message}"):
        hlow.compile(own_kernel(config), device)


def test_a_custom_call_gets_the_stream(gpu):
    streams = []
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(streams.append)
    hlow.register_custom_call("note_stream", function, device="cuda", convention="stream")
    (y,) = hlow.compile(Case('ROOT y = f32[2] custom-call(), custom_call_target="note_stream"', set()).text, "cuda")()
    assert streams == [y.__cuda_array_interface__["stream"]]


def test_a_profiler_sees_the_names_of_instructions(gpu, monkeypatch):
    hlow.compile(SQUARE, "cuda")(X)
    assert not gpu.ranges
    monkeypatch.setenv("NVTX_INJECTION64_PATH", "set by the profiler")
    hlow.compile(SQUARE.replace("(x, x)", '(x, x), metadata={op_name="jit(f)/mul"}'), "cuda")(X)
    assert gpu.ranges == [("hlow", "jit(f)/mul", ["cuLaunchKernel"])]
