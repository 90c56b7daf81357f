"""XLA's CPU back end, as the peer that hlow is compared with."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import compiler, core
from jax._src.interpreters import mlir
from jaxlib import xla_client
from jaxlib.cpu import _lapack
from jaxlib.mlir import ir

from hlow.ir import DType, Shape
from hlow.ir.trees import Array
from hlow.jax.internals.backends import xla_cpu_client
from hlow.jax.internals.placement import sharding_on
from hlow.tools.inspection.roofline import quickest


@functools.cache
def dispatch_seconds() -> float:
    """What `XlaProgram.run` takes for a program that does nothing. `jax.jit` has a quicker way in."""
    shapes = [Shape(DType.F32)]
    text = "func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"
    program = XlaProgram(text, shapes, shapes)
    return quickest(lambda: program.run([np.zeros((), np.float32)])[1])


class XlaProgram:
    """`module` is MLIR, or its text. `arguments` and `results` include its tokens."""

    def __init__(
        self, module: Any, arguments: Sequence[Shape], results: Sequence[Shape], callbacks: Sequence[Any] = ()
    ) -> None:
        self._arguments, self._results = arguments, results
        module = ir.Module.parse(module, mlir.make_ir_context()) if isinstance(module, str) else module
        _lapack.initialize()  # JAX does so only as it lowers a call, and without it XLA calls null pointers
        client = xla_cpu_client()
        self._device = client.local_devices()[0]
        devices, options = xla_client.DeviceList((self._device,)), compiler.get_compile_options(1, 1)
        self._executable = client.compile_and_load(module, devices, options, list(callbacks))

    def run(self, arrays: Sequence[Array]) -> tuple[list[Array], float]:
        """Its results, and the seconds that it took once copies of the arguments were in place."""
        given = iter(arrays)
        placed = [self._put(np.zeros(0, bool) if x.dtype is DType.TOKEN else next(given)) for x in self._arguments]
        start = time.perf_counter()
        outcome = self._executable.execute_sharded(placed, with_tokens=True)
        results = outcome.disassemble_into_single_device_arrays()
        outcome.consume_token().block_until_ready()
        for (result,) in results:
            result.block_until_ready()
        seconds = time.perf_counter() - start
        with jax.transfer_guard("allow"):
            return [np.asarray(x) for (x,), of in zip(results, self._results) if of.dtype is not DType.TOKEN], seconds

    def _put(self, x: Array) -> Any:
        with jax.enable_x64(), jax.transfer_guard("allow"):
            aval, sharding = core.ShapedArray(x.shape, x.dtype), sharding_on(self._device)
            placed = xla_client.batched_device_put(aval, sharding, [x], [self._device], force_copy=True)
        return placed.block_until_ready()
