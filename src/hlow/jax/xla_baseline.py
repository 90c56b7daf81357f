"""Time a program on XLA, as the baseline for `hlow profile --against xla`."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.errors import UnsupportedError
from hlow.ir import Module
from hlow.ir.trees import Array
from hlow.jax.internals import check_support
from hlow.tools.inspection.roofline import quickest, timed


def seconds_on_xla(module: Module, arguments: Sequence[Array]) -> float:
    """The quickest call on XLA's CPU back end, with the arguments already there."""
    try:
        import jax
    except ImportError as error:
        raise UnsupportedError('a race against XLA needs JAX: pip install ".[jax]" in hlow\'s folder') from error
    check_support()
    from jax.extend.backend import get_compile_options

    from hlow.jax.internals.backends import mlir_of_hlo, xla_cpu_client

    if module.entry.effects:
        raise UnsupportedError("a program with side effects cannot be raced, since that takes many calls")
    try:
        # Without its aliases, since XLA would use up the arguments.
        text, backend = mlir_of_hlo(str(Module(module.name, module.entry))), xla_cpu_client()
        with jax.enable_x64():
            executable = backend.compile_and_load(text, backend.devices()[:1], get_compile_options(1, 1))
            placed = [jax.device_put(x, backend.devices()[0]) for x in arguments]
        return quickest(lambda: timed(lambda: [x.block_until_ready() for x in executable.execute(placed)]))
    except RuntimeError as error:
        raise UnsupportedError(f"XLA cannot run this program: {error}") from None
