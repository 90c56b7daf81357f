"""What a `jax.experimental.buffer_callback` is called with. In jaxlib: PyFfiContext and PyFfiAnyBuffer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from jax.errors import JaxRuntimeError
from jax.experimental.buffer_callback import ExecutionStage

from hlow.ir.trees import Array


class ExecutionContext:
    stage = ExecutionStage.EXECUTE

    @property
    def stream(self) -> NoReturn:
        raise JaxRuntimeError(
            "XLA FFI GPU context is not available: hlow runs this on the host, where there is no stream"
        )


class Buffer:
    """The program's own memory. It is no array, whose repr in a traceback would read that after it is freed."""

    def __init__(self, array: Array, *, writeable: bool) -> None:
        self.dtype, self.ndim, self.shape, self.writeable = array.dtype, array.ndim, array.shape, writeable
        # As in jaxlib, DLPack does not say that an input is read-only: most consumers would refuse it.
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__
        self._view = array.view()
        self._view.flags.writeable = writeable

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._view, dtype, copy=copy)


def call_on_buffers(
    callbacks: Sequence[Callable[..., Any]], inputs: Sequence[Array], outputs: Sequence[Array], *, index: int
) -> None:
    buffers = [Buffer(x, writeable=False) for x in inputs] + [Buffer(x, writeable=True) for x in outputs]
    callbacks[index](ExecutionContext(), *buffers)
