"""A GPU's context, stream, memory pool and events, on cuda-bindings. In XLA: CudaExecutor.

Modules, libraries and graphs are built on this, and `driver.py` puts them together.
"""

from __future__ import annotations

import functools
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from hlow.backends.gpu.cuda import api
from hlow.backends.gpu.cuda.api import INSTEAD, bindings, call
from hlow.backends.gpu.dialects.nvptx import NvidiaThread
from hlow.backends.gpu.runtime import dlpack
from hlow.backends.gpu.runtime.commands import Work
from hlow.backends.gpu.runtime.driver import Driver, HostArray
from hlow.backends.gpu.targets import describe_nvidia
from hlow.errors import DeviceError

_OLDEST_DRIVER, _OLDEST_CAPABILITY = 12000, 80


def device_count() -> int:
    """How many GPUs this machine has. If it has none, or they cannot be used, the error says why."""
    try:
        (status,) = bindings().cuInit(0)
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"no NVIDIA driver was found; install one, {INSTEAD} ({error})") from None
    if status.name not in ("CUDA_SUCCESS", "CUDA_ERROR_NO_DEVICE"):
        raise DeviceError(f"the NVIDIA driver cannot start ({status.name}); see what nvidia-smi says, {INSTEAD}")
    if status.name == "CUDA_ERROR_NO_DEVICE" or not (count := call("cuDeviceGetCount")):
        raise DeviceError(f"the NVIDIA driver finds no GPU; check CUDA_VISIBLE_DEVICES, {INSTEAD}")
    if (version := call("cuDriverGetVersion")) < _OLDEST_DRIVER:
        raise DeviceError(f"the NVIDIA driver is for CUDA {version // 1000}; hlow needs one for CUDA 12 or later")
    return int(count)


class CudaDevice(Driver):
    """One stream and one pool in the primary context. It lasts as long as the process, so none is ever destroyed."""

    dialect = NvidiaThread

    def __init__(self, number: int) -> None:
        if number >= (count := device_count()):
            raise DeviceError(f"there is no device cuda:{number}; the last is cuda:{count - 1}")
        self.name, self.dlpack_device = f"cuda:{number}", (dlpack.CUDA, number)
        cu, device = bindings(), call("cuDeviceGet", number)

        def attribute(name: str) -> int:
            wanted = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(call("cuDeviceGetAttribute", wanted, device))

        capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        if capability < _OLDEST_CAPABILITY or not attribute("MEMORY_POOLS_SUPPORTED"):
            raise DeviceError(f"{self.name} is sm_{capability}; hlow needs sm_80 or later, with memory pools")
        sizes = attribute("MULTIPROCESSOR_COUNT"), attribute("MAX_THREADS_PER_MULTIPROCESSOR")
        self.target = describe_nvidia(capability, *sizes)
        self.context = call("cuDevicePrimaryCtxRetain", device)
        self._current = _ContextGuard(self.context)
        self._held: deque[tuple[Any, object]] = deque()
        self._releasing = threading.Lock()
        with self.current():
            non_blocking = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
            self.stream, self._capturing_stream = (int(call("cuStreamCreate", non_blocking)) for _ in range(2))
            self.pool = _create_pool(number)
        self._capture = threading.local()
        self.graph_lock = threading.Lock()  # a graph serves one call at a time, and so does the capturing stream

    @property
    def queue(self) -> int:
        """The stream that this thread's kernels and copies go to."""
        return int(vars(self._capture).get("stream", self.stream))

    @contextmanager
    def capture_stream(self) -> Iterator[int]:
        """Queue this thread's work on a stream of its own, so that a capture takes in no other's work, and no free."""
        self._capture.stream = self._capturing_stream
        try:
            yield self._capturing_stream
        finally:
            del self._capture.stream

    def current(self) -> AbstractContextManager[None]:
        return self._current

    def allocate(self, nbytes: int) -> int:
        try:
            return int(call("cuMemAllocFromPoolAsync", nbytes, self.pool, self.stream))
        except DeviceError:
            self.wait()  # so that all that was freed is back in the pool, and can be given back to the system
        call("cuMemPoolTrimTo", self.pool, 0)
        try:
            return int(call("cuMemAllocFromPoolAsync", nbytes, self.pool, self.stream))
        except DeviceError:
            free, total = call("cuMemGetInfo")
            sizes = f"{nbytes:,} bytes were asked for, and {free:,} of {total:,} are free"
            advice = "drop or donate arrays, or use smaller ones"
            raise DeviceError(f"{self.name} is out of memory: {sizes}; {advice}") from None

    def free(self, address: int) -> None:
        call("cuMemFreeAsync", address, self.stream)

    def upload(self, destination: int, source: HostArray) -> None:
        if source.size:
            call("cuMemcpyHtoDAsync", destination, source.ctypes.data, source.nbytes, self.stream)
            # By now the driver has staged pageable memory, which has no type; pinned memory it reads later.
            if _pointer_attribute("MEMORY_TYPE", source.ctypes.data):
                self.wait()

    def download(self, destination: HostArray, source: int) -> None:
        if destination.size:
            call("cuMemcpyDtoHAsync", destination.ctypes.data, source, destination.nbytes, self.stream)
            self.wait()

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        if nbytes:
            call("cuMemcpyDtoDAsync", destination, source, nbytes, self.queue)

    def zero(self, destination: int, nbytes: int) -> None:
        call("cuMemsetD8Async", destination, 0, nbytes, self.queue)

    def fill(self, destination: int, words: int, pattern: int) -> None:
        call("cuMemsetD32Async", destination, pattern, words, self.queue)

    def wait(self) -> None:
        call("cuStreamSynchronize", self.stream)
        self._release()

    def waiter(self) -> tuple[int, int]:
        return int(call("cuGetProcAddress", b"cuStreamSynchronize", _OLDEST_DRIVER, 0)[0]), self.stream

    def precede(self, stream: int) -> None:
        _order(self.stream, stream)

    def follow(self, stream: int) -> None:
        _order(stream, self.stream)

    def hold(self, owner: object) -> None:
        self._release()
        self._held.append((_recorded(self.stream), owner))

    def _release(self) -> None:
        """Drop what is held for work that has run. A finaliser may come here at any moment, so it never blocks."""
        if self._releasing.acquire(blocking=False):
            try:
                while self._held and bindings().cuEventQuery(self._held[0][0])[0].name != "CUDA_ERROR_NOT_READY":
                    call("cuEventDestroy", self._held.popleft()[0])
            finally:
                self._releasing.release()

    def reaches(self, address: int) -> bool:
        kind = _pointer_attribute("MEMORY_TYPE", address)
        if kind == bindings().CUmemorytype.CU_MEMORYTYPE_DEVICE and not _pointer_attribute("IS_MANAGED", address):
            return _pointer_attribute("DEVICE_ORDINAL", address) == self.dlpack_device[1]
        return bool(kind)

    def named(self, work: Work, name: str) -> Work:
        """Nsight's tools announce themselves by that variable."""
        if "NVTX_INJECTION64_PATH" in os.environ:
            with suppress(ImportError):
                return functools.partial(_within, api.module("nvtx").annotate(name, domain="hlow"), work)
        return work


class _ContextGuard:
    def __init__(self, context: Any) -> None:
        self.context = context

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", self.context)

    def __exit__(self, *error: object) -> None:
        call("cuCtxPopCurrent")


def _within(annotation: AbstractContextManager[object], work: Work, addresses: Sequence[int]) -> None:
    with annotation:
        work(addresses)


def _create_pool(number: int) -> Any:
    cu = bindings()
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type, properties.location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, number
    pool = call("cuMemPoolCreate", properties)
    # By default a pool gives all its spare memory back at every wait.
    threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    call("cuMemPoolSetAttribute", pool, threshold, cu.cuuint64_t(2**64 - 1))
    return pool


def _pointer_attribute(name: str, address: int) -> int:
    """It is 0 for memory that the driver does not know."""
    wanted = getattr(bindings().CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    return int(call("cuPointerGetAttributes", 1, [wanted], address)[0])


def _recorded(stream: int) -> Any:
    event = call("cuEventCreate", bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING)
    call("cuEventRecord", event, stream)
    return event


def _order(first: int, second: int) -> None:
    if first != second:
        event = _recorded(first)
        call("cuStreamWaitEvent", second, event, 0)
        call("cuEventDestroy", event)
