"""Devices, which are known by their names."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from hlow.backends.backend import Backend
from hlow.errors import DeviceError
from hlow.ir import DType
from hlow.runtime.signature import as_numpy

# For each kind of device, the module that has its BACKEND.
_BACKENDS = {
    "cpu": "hlow.backends.cpu.backend",
    "cuda": "hlow.backends.gpu.backend",
    "cuda-sim": "hlow.backends.gpu.backend",
    "interpreter": "hlow.backends.interpreter",
}
_NUMBERED = ("cuda",)  # the kinds that a machine may have several of


def devices() -> list[str]:
    """The names of the devices that this machine has."""
    return list(dict.fromkeys(name for kind in _BACKENDS for name in backend_of(kind).devices()))


def device_put(x: Any, device: str | None = None) -> Any:
    """A copy of an array, in the form that programs on `device` take with no more copying."""
    device = choose_device(device, [x])
    array = as_numpy(x, "the value")
    try:
        return backend_of(device).put(np.require(array, DType.of(array.dtype).numpy, ["C", "A"]), device)
    except MemoryError as error:
        raise DeviceError(f"out of memory: {error}") from None


def backend_of(device: str) -> Backend:
    backend: Backend = importlib.import_module(_BACKENDS[device.partition(":")[0]]).BACKEND
    return backend


def choose_device(device: object = None, arguments: Iterable[Any] = ()) -> str:
    """The device named; else the arguments' own, else `HLOW_DEVICE`, else the CPU. `cuda` is spelled `cuda:0`."""
    source = ""
    if device is None:
        device = device_holding(arguments)
    if device is None:
        device, source = os.environ.get("HLOW_DEVICE") or "cpu", " (from HLOW_DEVICE)"
    kind, colon, number = str(device).partition(":")
    if kind not in _BACKENDS or (colon and not (kind in _NUMBERED and number.isascii() and number.isdigit())):
        raise DeviceError(f"there is no device {device!r}{source}; the devices are {', '.join(_BACKENDS)}")
    return f"{kind}:{int(number or 0)}" if kind in _NUMBERED else kind


def device_holding(arguments: Iterable[Any]) -> str | None:
    """The device of the first of hlow's own arrays, which name it in `hlow_device`."""
    return next((x.hlow_device for x in arguments if hasattr(x, "hlow_device")), None)
