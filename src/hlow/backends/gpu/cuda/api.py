"""NVIDIA's Python modules, imported on first use, and a checked call to the driver."""

from __future__ import annotations

import functools
import importlib
import re
from typing import Any

from hlow.errors import DeviceError, ExecutionError, HlowError

INSTEAD = 'or use the device "cuda-sim" or "cpu"'
WORKSPACE_ALIGNMENT = 256
_REFUSAL = re.compile("NOT_SUPPORTED|NOT_IMPLEMENTED|INVALID_VALUE|INVALID_SIZE|ARCH_MISMATCH|BAD_PARAM")


def module(name: str) -> Any:
    return importlib.import_module(name)


def library(name: str) -> Any:
    """Its functions check their own statuses, and raise an exception of its own."""
    return module(name if name == "cudnn" else f"nvmath.bindings.{name}")


def is_refusal(error: Exception) -> bool:
    """Whether a library has said that it cannot do a problem. Each one's exceptions spell out the status."""
    return not isinstance(error, HlowError) and bool(_REFUSAL.search(str(error)))


@functools.cache
def bindings() -> Any:
    try:
        return module("cuda.bindings.driver")
    except ImportError:
        raise DeviceError(
            f'the device "cuda" needs an extra: pip install ".[cuda]" in hlow\'s folder; {INSTEAD}'
        ) from None


def call(name: str, *arguments: Any) -> Any:
    """Call the driver and check its status. Gives the one value that the call returns, if it has one."""
    status, *values = getattr(bindings(), name)(*arguments)
    if status == 0:
        return values[0] if len(values) == 1 else values
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise DeviceError(f"the GPU is out of memory (in {name}); drop arrays that are not needed, or use smaller ones")
    raise ExecutionError(f"{name} failed with {status.name}")
