"""Time a program on XLA, as the baseline for `hlow profile --against xla`."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.errors import UnsupportedError
from hlow.ir import Module
from hlow.ir.trees import Array, shape_of
from hlow.jax.internals import check_support
from hlow.tools.inspection.roofline import quickest


def seconds_on_xla(module: Module, arguments: Sequence[Array]) -> float:
    """The quickest call on XLA's CPU back end, with the arguments already there."""
    try:
        import jax  # noqa: F401
    except ImportError as error:
        raise UnsupportedError('a race against XLA needs JAX: pip install ".[jax]" in hlow\'s folder') from error
    check_support()
    from hlow.jax.internals.backends import mlir_of_hlo
    from hlow.jax.internals.xla_cpu import XlaProgram

    if module.entry.effects:
        raise UnsupportedError("a program with side effects cannot be raced, since that takes many calls")
    try:
        # Without its aliases, since XLA would use up the arguments.
        program = XlaProgram(mlir_of_hlo(str(Module(module.name, module.entry))), list(map(shape_of, arguments)), ())
        return quickest(lambda: program.run(arguments)[1])
    except RuntimeError as error:
        raise UnsupportedError(f"XLA cannot run this program: {error}") from None
