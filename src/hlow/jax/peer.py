"""XLA as a rival, for `hlow profile --against xla`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hlow.errors import UnsupportedError
from hlow.ir import Module
from hlow.ir.trees import Array
from hlow.tools.inspection.limits import quickest, timed


def seconds_on_xla(module: Module, arguments: Sequence[Array]) -> float:
    """The quickest call on XLA's CPU back end, with the arguments already there."""
    try:
        import jax
        from jax.extend.backend import get_backend, get_compile_options
        from jaxlib import xla_client
    except ImportError as error:
        raise UnsupportedError('a race against XLA needs JAX: pip install ".[jax]" in hlow\'s folder') from error
    if module.entry.effects:
        raise UnsupportedError("a program with side effects cannot be raced, since that takes many calls")
    xla: Any = xla_client
    try:
        # Without its aliases, since XLA would use up the arguments.
        proto = xla.hlo.hlo_module_from_text(str(Module(module.name, module.entry))).as_serialized_hlo_module_proto()
        text, backend = xla._xla.mlir.xla_computation_to_mlir_module(xla.XlaComputation(proto)), get_backend("cpu")
        with jax.enable_x64():
            executable = backend.compile_and_load(text, backend.devices()[:1], get_compile_options(1, 1))
            placed = [jax.device_put(x, backend.devices()[0]) for x in arguments]
        return quickest(lambda: timed(lambda: [x.block_until_ready() for x in executable.execute(placed)]))
    except RuntimeError as error:
        raise UnsupportedError(f"XLA cannot run this program: {error}") from None
