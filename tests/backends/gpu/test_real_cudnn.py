"""hlow's calls to cuDNN itself, where that is installed. Told of an H100, it plans with no GPU, but runs nothing."""

import functools
import json

import pytest

from hlow.backends.gpu.cuda import cudnn as ours
from hlow.backends.gpu.descriptions import ProblemDescription, ProblemKind, SpatialAxis, View
from hlow.ir.dtypes import BF16, F16, F32, F64

cudnn = pytest.importorskip("cudnn", reason="the cuda extra is not installed")

H100 = {
    "deviceName": "NVIDIA H100 80GB HBM3",
    "deviceVer": 900,
    "driverVer": 13000,
    "cudaDeviceId": 0,
    "pciDeviceId": 0,
    "isTccDriver": 0,
    "supportCoopLaunch": 1,
    "multiProcessorCount": 132,
    "warpSize": 32,
    "maxCtasPerSM": 32,
    "maxThreadsPerBlock": 1024,
    "maxThreadsPerSM": 2048,
    "maxGridSize": [2**31 - 1, 65535, 65535],
    "maxBlockSize": [1024, 1024, 64],
    "regsPerBlock": 65536,
    "maxRegistersPerSM": 65536,
    "maxSharedMemoryPerBlock": 48 << 10,
    "maxSharedMemoryPerBlockOptin": 227 << 10,
    "oversizedSharedMemoryPerBlock": 0,
    "reservedSharedMemoryPerBlock": 1024,
    "totalGlobalMem": 80 << 30,
    "l2CacheSize": 50 << 20,
    "memoryBusWidth": 5120,
    "smClockRateKHz": 1980000,
    "memClockRateKHz": 2619000,
}
SAME = (SpatialAxis(1, 1, 1, 1),)
SHAPES = {  # x, w, y and the window
    "plain": ((8, 64, 28, 28), (32, 64, 3, 3), (8, 32, 28, 28), SAME * 2),
    "strided, with padding after": ((8, 16, 56, 56), (32, 16, 3, 3), (8, 32, 28, 28), (SpatialAxis(0, 1, 2, 1),) * 2),
    "grouped and dilated": ((8, 16, 8, 8), (32, 4, 3, 3), (8, 32, 8, 8), (SpatialAxis(2, 2, 1, 2),) * 2),
    "of three axes": ((2, 8, 8, 8, 8), (8, 8, 3, 3, 3), (2, 8, 8, 8, 8), SAME * 3),
}


@pytest.fixture
def first_choice(monkeypatch):
    device = cudnn.create_device_properties(json.dumps(H100))
    monkeypatch.setattr(cudnn, "pygraph", functools.partial(cudnn.pygraph, device_property=device))

    def choose(kind, dtype, shapes, result_type=None, **epilogue):
        *dims, window = SHAPES[shapes]
        x, w, y = (View.features_last(dtype, each) for each in dims)
        lhs, rhs, result = {ProblemKind.FORWARD: (x, w, y), ProblemKind.INPUT_GRADIENT: (y, w, x)}.get(kind, (x, y, w))
        description = ProblemDescription(
            kind, lhs, rhs, result._replace(dtype=result_type or dtype), window, **epilogue
        )
        return next(ours.algorithms(None, None, description), None)

    return choose


@pytest.mark.parametrize(("dtype", "tf32"), [(F32, True), (F32, False), (F16, False), (BF16, False), (F64, False)])
@pytest.mark.parametrize("kind", [ProblemKind.FORWARD, ProblemKind.INPUT_GRADIENT, ProblemKind.FILTER_GRADIENT])
@pytest.mark.parametrize("shapes", SHAPES)
def test_it_has_a_deterministic_plan(shapes, kind, dtype, tf32, first_choice):
    assert first_choice(kind, dtype, shapes, may_use_tf32=tf32).workspace_bytes <= 1 << 28


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize("more", [{}, {"activation": "relu"}, {"activation": "relu", "beta": 1.0}])
def test_it_fuses_a_bias_and_what_follows(dtype, more, first_choice):
    assert first_choice(ProblemKind.FORWARD, dtype, "plain", has_bias=True, may_use_tf32=dtype is F32, **more)


def test_what_it_has_no_ready_kernel_for_is_refused_without_an_error(first_choice):
    assert first_choice(ProblemKind.INPUT_GRADIENT, F32, "plain", beta=1.0) is None
    assert first_choice(ProblemKind.FORWARD, BF16, "plain", result_type=F32) is None
