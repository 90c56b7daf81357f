"""`hlow.Array`: an array in a GPU's memory. In XLA: PjRtBuffer."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hlow.backends.gpu.runtime import dlpack
from hlow.backends.gpu.runtime.driver import DeviceMemory, Driver, HostArray
from hlow.ir import DType, Shape


class Array:
    """A row-major array on a GPU. The work that fills it may still be running; reading it on the host waits."""

    def __init__(self, driver: Driver, shape: Shape, address: int, owner: object) -> None:
        self.dtype, self.shape = shape.dtype.numpy, shape.dims
        self._driver, self._address, self._owner = driver, address, owner

    def __repr__(self) -> str:
        return f"<hlow.Array {self.dtype.name}[{','.join(map(str, self.shape))}] on {self.hlow_device}>"

    @property
    def hlow_device(self) -> str:
        return self._driver.name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def block_until_ready(self) -> Array:
        with self._driver.current():
            self._driver.wait()
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError(f"an array on {self.hlow_device} cannot be read on the host without a copy")
        array = np.empty(self.shape, self.dtype)
        with self._driver.current():
            self._driver.download(array, self._address)
        return array if dtype is None else array.astype(dtype, copy=False)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._driver.dlpack_device[0] != dlpack.CUDA:
            raise AttributeError(f"an array on {self.hlow_device} is not in CUDA memory")
        data = (self._address if self.size else 0), False
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": data,
            "stream": self._driver.stream,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._driver.dlpack_device

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> object:
        driver = self._driver
        if dl_device is not None and tuple(dl_device) != driver.dlpack_device:
            if tuple(dl_device) != (dlpack.CPU, 0) or copy is False:
                raise BufferError(f"an array on {self.hlow_device} cannot be exported to the device {dl_device}")
            host = np.asarray(self)
            return dlpack.export(host, host.ctypes.data, (dlpack.CPU, 0), max_version)
        with driver.current():
            source = copy_of(self) if copy else self
            if stream != dlpack.NO_STREAM:
                driver.precede(stream or dlpack.DEFAULT_STREAM)
        return dlpack.export(source, source._address, driver.dlpack_device, max_version)


def empty(driver: Driver, shape: Shape) -> Array:
    memory = DeviceMemory(driver, shape.nbytes)
    return Array(driver, shape, memory.address, memory)


def from_host(driver: Driver, array: HostArray) -> Array:
    memory = DeviceMemory.holding(driver, array)
    return Array(driver, Shape(DType.of(array.dtype), array.shape), memory.address, memory)


def copy_of(array: Array) -> Array:
    result = empty(array._driver, Shape(DType.of(array.dtype), array.shape))
    array._driver.copy(result._address, array._address, array.nbytes)
    return result


def address_of(array: Array) -> int:
    return array._address


def is_borrowed(array: Array) -> bool:
    """Whether its memory is another library's."""
    return not isinstance(array._owner, DeviceMemory)


def reshaped(array: Array, shape: Shape) -> Array:
    """The same memory, as another type."""
    return Array(array._driver, shape, array._address, array._owner)
