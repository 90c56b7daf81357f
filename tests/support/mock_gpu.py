"""Makes the device "cuda" a mock of NVIDIA's driver, whose `libraries` are mocks too."""

import contextlib
import functools
import gc
from types import SimpleNamespace

from nvmath import bindings
from support import mock_cuda, mock_libraries, mock_matmuls
from support.gpu_programs import simulator

from hlow.backends.gpu import backend, pipeline
from hlow.backends.gpu.cuda import api
from hlow.backends.gpu.targets import SM_80


@contextlib.contextmanager
def installed(monkeypatch, runs=True):
    """Unless it `runs`, programs can only be compiled."""
    mock = mock_cuda.Driver()
    names = "cublas", "cufft", "cusolver", "cusolverDn"
    mock.libraries = {x: mock_libraries.Library(getattr(bindings, x), mock) for x in names}
    mock.libraries |= {"cublasLt": mock_matmuls.CublasLt(mock), "cudnn": mock_matmuls.Cudnn(mock)}
    mock.ranges = []
    finder = SimpleNamespace(load_nvidia_dynamic_lib=lambda name: None, DynamicLibNotFoundError=LookupError)
    others = {
        "driver": mock,
        "pathfinder": finder,
        "nvtx": SimpleNamespace(annotate=functools.partial(_annotate, mock)),
    }

    def module(name):
        if found := (mock.libraries | others).get(name.rpartition(".")[2]):
            return found
        raise ModuleNotFoundError(f"No module named {name!r}")

    monkeypatch.setattr(api, "module", module)
    monkeypatch.setattr(backend.BACKEND, "_drivers", {})
    if runs:
        monkeypatch.setattr(pipeline, "GpuCode", functools.partial(_code_with_twin, mock, pipeline.GpuCode))
    api.bindings.cache_clear()
    gc.freeze()  # so that the collection at the end looks only at what is new
    gc.disable()  # a finaliser must not call the mock while that is running queued work
    try:
        yield mock
    finally:
        backend.BACKEND._drivers.clear()
        backend._gatherer.cache_clear()
        gc.enable()
        gc.collect()
        gc.unfreeze()
        api.bindings.cache_clear()
    assert mock.contexts == 0 and not mock.captures


def _code_with_twin(mock, make, fused, target, options, donated, dialect, workspace):
    """Gives the mock, to run in place of each kernel, the simulator's."""
    twin = simulator(SM_80)
    code = make(fused, twin.target, options, donated, twin.dialect, workspace)
    if code.signatures:
        mock.kernels |= {x.name: run for x, run in zip(code.signatures, twin.load(code.text, code.signatures))}
    return make(fused, target, options, donated, dialect, workspace)


@contextlib.contextmanager
def _annotate(mock, name, domain):
    first = len(mock.calls)
    yield
    mock.ranges.append((domain, name, [call[0] for call in mock.calls[first:]]))
