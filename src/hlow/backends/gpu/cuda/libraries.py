"""One device's libraries: their handles, the calls that have been planned, and what their failures become."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple

from hlow.backends.gpu.cuda import api, autotuning, cublas_lt, cudnn
from hlow.backends.gpu.cuda.cufft import FftPlan
from hlow.backends.gpu.cuda.cusolver import Factorisation
from hlow.backends.gpu.cuda.device import CudaDevice
from hlow.backends.gpu.descriptions import ProblemDescription, ProblemKind
from hlow.backends.gpu.runtime.commands import Work
from hlow.backends.gpu.runtime.driver import LibraryKernel
from hlow.backends.gpu.tuning import AUTOTUNE_ALGORITHMS, KEPT_FFT_PLANS
from hlow.errors import DeviceError, ExecutionError, HlowError, Span
from hlow.indexing.rounding import round_up
from hlow.ir import Node, Shape
from hlow.ir.library_calls import LibraryCall


class _Library(NamedTuple):
    title: str
    oldest: int  # as it numbers its versions
    version: Callable[[], int]
    create: str  # the function that makes its handle, if it has one


_LIBRARIES = {
    "cublas": _Library("cuBLAS", 12, lambda: api.library("cublas").get_property(0), "create"),  # the major version
    "cublasLt": _Library("cuBLASLt", 120000, lambda: api.library("cublasLt").get_version(), "create"),
    "cudnn": _Library("cuDNN", 90000, lambda: api.library("cudnn").backend_version(), "create_handle"),
    "cufft": _Library("cuFFT", 11000, lambda: api.library("cufft").get_version(), ""),
    "cusolverDn": _Library("cuSOLVER", 11400, lambda: api.library("cusolver").get_version(), "create"),
}


class Libraries:
    def __init__(self, device: CudaDevice) -> None:
        self.device = device
        self.handle = functools.cache(_opened)
        self.algorithm_for = functools.cache(self._algorithm_for)
        self._transform = functools.lru_cache(KEPT_FFT_PLANS)(functools.partial(FftPlan, device))
        self._lock = threading.Lock()  # a handle or a plan serves one call at a time

    def kernel_for(self, node: Node) -> LibraryKernel | None:
        name = node.attrs["name"]
        if description := node.attrs["description"]:
            chosen = self.algorithm_for(description)
        else:
            with self._lock, _reported(name, node.span):
                chosen = self._planned(node)
        return chosen and chosen._replace(work=functools.partial(self._run, name, node.span, chosen.work))

    def _run(self, name: str, span: Span | None, work: Work, addresses: Sequence[int]) -> None:
        with self._lock, _reported(name, span):
            work(addresses)

    def _planned(self, node: Node) -> LibraryKernel | None:
        name = node.attrs["name"]
        try:
            if name == "fft":
                self.handle("cufft")
                operand = Shape(node.operands[0].dtype, node.operands[0].dims)
                transform = self._transform(node.attrs["fft_type"], node.attrs["fft_length"], operand)
                return _aligned(LibraryKernel(transform, transform.workspace_bytes))
            if hasattr(Factorisation, name):
                factorisation = Factorisation(self.device, self.handle, LibraryCall.of(node))
                return _aligned(LibraryKernel(factorisation, factorisation.measure(), is_capturable=False))
        except Exception as error:
            if not api.is_refusal(error):
                raise
            refused = f"{name} of {node.operands[0].shape} ({error})"
            warnings.warn(f"NVIDIA's library refuses {refused}, so it runs on the host", RuntimeWarning, stacklevel=1)
        return None

    def _algorithm_for(self, description: ProblemDescription) -> LibraryKernel | None:
        name, family = ("cublasLt", cublas_lt) if description.kind is ProblemKind.MATMUL else ("cudnn", cudnn)
        with self._lock, _reported(description.kind, None):
            try:
                found = family.algorithms(self.device, self.handle(name), description)
                candidates = list(map(_aligned, islice(found, AUTOTUNE_ALGORITHMS if description.is_tuned else 1)))
                return autotuning.best_of(self.device, description, candidates)
            except Exception as error:
                if not api.is_refusal(error):
                    raise
                return None


def _opened(name: str) -> Any:
    """Load a library, check its version, and make its handle if it has one."""
    library = _LIBRARIES[name]
    cu = f"cu{api.call('cuDriverGetVersion') // 1000}"
    wheels = f"nvidia-cudnn-frontend nvidia-cudnn-{cu}" if name == "cudnn" else f'"nvmath-python[{cu}]"'
    try:
        if name == "cudnn":
            _load_for_cudnn()
        if (version := library.version()) < library.oldest:
            raise ImportError(f"its version is {version}, and hlow needs {library.oldest} or later")
    except Exception as error:
        why = str(error).partition("\n")[0]  # the rest lists every folder that was searched
        raise DeviceError(f"{library.title} cannot be used ({why}): pip install --upgrade {wheels}") from error
    try:
        return library.create and getattr(api.library(name), library.create)()
    except Exception as error:
        raise DeviceError(f"{library.title} cannot start ({error}); see whether the GPU has memory to spare") from error


def _load_for_cudnn() -> None:
    """Its front end opens these by name, which finds no wheel's copy unless that is loaded already."""
    finder = api.module("cuda.pathfinder")
    for name in ("cudart", "cudnn"):
        with suppress(finder.DynamicLibNotFoundError):
            finder.load_nvidia_dynamic_lib(name)


@contextmanager
def _reported(name: str, span: Span | None) -> Iterator[None]:
    try:
        yield
    except DeviceError as error:
        raise DeviceError(error.message, span) from error
    except HlowError:
        raise
    except Exception as error:
        raise ExecutionError(f"{name} failed: {error}", span) from error


def _aligned(call: LibraryKernel) -> LibraryKernel:
    """The arena's slices are less aligned than the libraries want their workspaces."""

    def work(addresses: Sequence[int]) -> None:
        *arrays, workspace = addresses
        call.work([*arrays, round_up(workspace, api.WORKSPACE_ALIGNMENT)])

    nbytes = call.workspace_bytes + api.WORKSPACE_ALIGNMENT if call.workspace_bytes else 0
    return LibraryKernel(work, nbytes, call.is_capturable)
