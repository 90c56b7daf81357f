"""CUDA modules: PTX, JIT-compiled by NVIDIA's driver, and launches of its kernels."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hlow.backends.gpu.cuda.api import bindings, call
from hlow.backends.gpu.cuda.device import CudaDevice
from hlow.backends.gpu.runtime.driver import Function
from hlow.errors import ExecutionError, HlowError, Span, UnsupportedError

_LOG_BYTES = 1 << 13
_STATIC_SHARED_BYTES = 48 << 10  # a kernel must ask to have more


class CudaModule:
    """It is unloaded when the last of its functions is dropped."""

    def __init__(self, device: CudaDevice, ptx: str, span: Span | None) -> None:
        self.device, self.span = device, span
        log = bytearray(_LOG_BYTES)
        try:
            self.handle = _compiled(ptx.encode(errors="replace") + b"\0", log)
        except ExecutionError as error:
            said = log.partition(b"\0")[0].decode(errors="replace")
            raise UnsupportedError(f"the driver cannot compile the PTX: {error}\n{said}".strip(), span) from None
        weakref.finalize(self, _unload, device, self.handle).atexit = False

    def kernel(self, name: str) -> Any:
        try:
            return call("cuModuleGetFunction", self.handle, name.encode(errors="replace"))
        except ExecutionError as error:
            raise UnsupportedError(f"the PTX has no kernel {name!r}: {error}", self.span) from None

    def function(self, name: str, grid: Sequence[int], block: Sequence[int], shared_bytes: int) -> Function:
        handle = self.kernel(name)
        if shared_bytes > _STATIC_SHARED_BYTES:
            most = bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", handle, most, shared_bytes)
        return functools.partial(self._launch, (handle, *grid, *block, shared_bytes))

    def _launch(self, setup: Sequence[Any], addresses: Sequence[int], numbers: Sequence[int]) -> None:
        kinds = (ctypes.c_void_p,) * len(addresses) + (ctypes.c_int,) * len(numbers)
        parameters = ((*addresses, *numbers), kinds) if kinds else 0
        call("cuLaunchKernel", *setup, self.device.queue, parameters, 0)


def _compiled(ptx: bytes, log: bytearray) -> Any:
    """On every core, unless the driver or its bindings are too old to know that option."""
    option = bindings().CUjit_option
    with suppress(AttributeError, TypeError, ExecutionError):
        return call("cuModuleLoadDataEx", ptx, 1, [option.CU_JIT_SPLIT_COMPILE], [0])
    options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    return call("cuModuleLoadDataEx", ptx, 2, options, [log, len(log)])


def _unload(device: CudaDevice, module: Any) -> None:
    with suppress(HlowError), device.current():  # after a kernel's fault every call fails, and that has been reported
        device.wait()
        call("cuModuleUnload", module)
