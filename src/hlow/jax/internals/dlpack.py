"""DLPack for hlow's arrays, both ways and with no copy.

jaxlib's own would go by the platform's name, take a GPU array's copy on the host for the array, and let an exported
array's memory go when that is deleted.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from jax._src.array import ArrayImpl
from jax._src.typing import DLDeviceType
from jax.errors import JaxRuntimeError
from jaxlib import _jax

from hlow.jax.internals import wrap
from hlow.jax.pjrt.buffers import strided_array_at
from hlow.jax.pjrt.sharing import gpu_array_of, viewing
from hlow.llvm.runtime_functions import address_in

DeviceOf = Callable[[Any], str | None]

_ALIGNMENT = 16  # bytes: what XLA promises the FFI handlers that libraries write for it


def install(device_of: DeviceOf) -> None:
    """`device_of` names the device of hlow's that a JAX device's platform is for, if any."""
    kind: Any = ArrayImpl
    jax_device, jax_interface = kind.__dlpack_device__, kind.__cuda_array_interface__

    def place_of(x: Any) -> tuple[DLDeviceType, int] | None:
        """DLPack's name for where one of hlow's unsharded arrays is."""
        device, *others = x.sharding.device_set
        if others or not (name := device_of(device)):
            return None
        is_on_gpu = name.startswith("cuda:") and x.sharding.memory_kind == "device"
        return (DLDeviceType.kDLCUDA, device.local_hardware_id) if is_on_gpu else (DLDeviceType.kDLCPU, 0)

    def interface(x: Any) -> Any:
        if (place := place_of(x)) is None:
            return jax_interface.__get__(x)
        if place[0] != DLDeviceType.kDLCUDA or x.is_deleted():
            raise AttributeError("__cuda_array_interface__ is only defined for GPU buffers.")
        return gpu_array_of(x).__cuda_array_interface__

    def export(original: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _export(x, place, *args, **kwargs) if (place := place_of(x)) else original(x, *args, **kwargs)

    def import_(original: Any, capsule: Any, device: Any, stream: Any, copy: Any = None, *rest: Any) -> Any:
        if not device_of(device):
            return original(capsule, device, stream, copy, *rest)
        return _import(capsule, copy, lambda own: original(own, device, None, False, *rest))

    kind.__dlpack_device__ = lambda x: place_of(x) or jax_device(x)
    kind.__cuda_array_interface__ = property(interface)
    wrap(_jax, "buffer_to_dlpack_managed_tensor", export)
    wrap(_jax, "dlpack_managed_tensor_to_buffer", import_)


def _export(
    x: Any, place: tuple[DLDeviceType, int], stream: int | None = None, max_version: Any = None, copied: bool = False
) -> Any:
    from hlow.backends.gpu.runtime import dlpack

    if place[0] == DLDeviceType.kDLCUDA:
        capsule = gpu_array_of(x).__dlpack__(stream=stream, max_version=max_version)
    else:
        view = np.asarray(x)
        capsule = dlpack.export(view, address_in(view), place, max_version)
    dlpack.set_flags(capsule, dlpack.IS_COPIED if copied else dlpack.READ_ONLY)
    return capsule


def _import(capsule: Any, copy: bool | None, to_array: Callable[[Any], Any]) -> Any:
    from hlow.backends.gpu.runtime import dlpack

    foreign, (kind, number) = dlpack.foreign_in(capsule), dlpack.device_in(capsule)
    if not foreign.is_row_major or foreign.address % _ALIGNMENT:
        if copy is False and not foreign.is_row_major:
            raise ValueError("Specified input which requires a copy, since it is not row-major. However copy=False.")
        if copy is False:  # JAX looks for these words
            raise JaxRuntimeError(f"INVALID_ARGUMENT: the buffer is not aligned to {_ALIGNMENT} bytes.")
        copy = True
    if kind == dlpack.CUDA:
        from hlow.backends.gpu.backend import BACKEND

        array: Any = BACKEND.take(foreign, f"cuda:{number}", copy=bool(copy))
    else:
        shape, address, strides, owner = foreign
        array = strided_array_at(address, shape, [n * shape.dtype.itemsize for n in strides], owner)
        array = (array.copy() if copy else array).view(shape.dtype.numpy)
    # jaxlib reads the shape and the type from a capsule, and the plug-in takes the memory from the array.
    return viewing(array, lambda: to_array(dlpack.export(array, _ALIGNMENT, (dlpack.CPU, 0), None)))
