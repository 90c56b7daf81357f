"""`hlow.jit` and `hlow.lower`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from hlow.errors import ArgumentError, UnsupportedError
from hlow.ir import Module
from hlow.jax.internals import check_support
from hlow.runtime.devices import choose_device

try:
    import jax
except ImportError as error:
    raise UnsupportedError('hlow.jit and hlow.lower need JAX: pip install ".[jax]" in hlow\'s folder') from error

check_support()

from hlow.jax.internals import backends, calls  # noqa: E402
from hlow.jax.modules import Lowered  # noqa: E402


def lower(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Module:
    """The program that a JAX function is for these arguments, which may be arrays or `jax.ShapeDtypeStruct`s.

    It has an input for each array in the arguments, and an output for each in the result. To make an argument static,
    pass a function that is already jitted.
    """
    if not callable(function):
        raise ArgumentError(f"hlow.lower takes a function, not {type(function).__name__}")
    jitted: Any = function if isinstance(function, jax.stages.Wrapped) else jax.jit(function)
    traced = jitted.trace(*args, **kwargs)
    if any(jax.export.is_symbolic_dim(n) for x in traced.jaxpr.in_avals for n in getattr(x, "shape", ())):
        raise UnsupportedError("hlow.lower needs fixed sizes; for symbolic ones, compile jax.export's mlir_module()")
    mlir, callbacks = backends.lower(traced)
    return Lowered(mlir, callbacks, with_locations=True).module


def jit(function: Callable[..., Any] | None = None, /, *, device: Any = None, **arguments: Any) -> Any:
    """`jax.jit`, with all of its arguments, on one of hlow's devices. `compiler_options` may hold hlow's options."""
    if function is None:
        return functools.partial(jit, device=device, **arguments)
    if isinstance(device, jax.Device):  # as for `jax.jit`, it is where the results go
        arguments["device"], device = device, backends.device_of(device)
    return calls.jit(function, choose_device(device), arguments)
