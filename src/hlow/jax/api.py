"""`hlow.jit` and `hlow.lower`."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from hlow.errors import ArgumentError, UnsupportedError
from hlow.ir import Module

try:
    import jax
except ImportError as error:
    raise UnsupportedError('hlow.jit and hlow.lower need JAX: pip install ".[jax]" in hlow\'s folder') from error

from hlow.jax import internals
from hlow.jax.modules import Lowered, naming_source_lines

_CALLS_ON_TRUST = 200


def lower(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Module:
    """The program that a JAX function is for these arguments, which may be arrays or `jax.ShapeDtypeStruct`s.

    It has an input for each array in the arguments, and an output for each in the result. To make an argument static,
    pass a function that is already jitted.
    """
    if not callable(function):
        raise ArgumentError(f"hlow.lower takes a function, not {type(function).__name__}")
    jitted: Any = function if isinstance(function, jax.stages.Wrapped | Jitted) else jax.jit(function)
    traced = jitted.trace(*args, **kwargs)
    if any(jax.export.is_symbolic_dim(n) for x in traced.jaxpr.in_avals for n in getattr(x, "shape", ())):
        raise UnsupportedError("hlow.lower needs fixed sizes; for symbolic ones, compile jax.export's mlir_module()")
    mlir, callbacks = internals.lower(traced)
    with naming_source_lines(mlir):
        return Lowered(mlir, callbacks, with_locations=True).module


def jit(function: Callable[..., Any] | None = None, /, *, device: str | None = None, **arguments: Any) -> Any:
    """`jax.jit`, with all of its arguments, on one of hlow's devices. `compiler_options` may hold hlow's options."""
    if function is None:
        return functools.partial(jit, device=device, **arguments)
    return Jitted(function, internals.sharding_on(internals.jax_device(device)), arguments)


class Jitted:
    """A jitted function whose results are on hlow's device, which is what makes JAX run it there."""

    def __init__(self, function: Callable[..., Any], sharding: Any, arguments: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._sharding, self._devices = sharding, sharding.device_set
        self._calls_on_trust = 0
        self._has_results: bool | None = None
        if arguments.get("out_shardings") is None:
            arguments = {**arguments, "out_shardings": sharding}
        self._jitted: Any = jax.jit(function, **arguments)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Looking for arrays on other devices costs as much as a small call, so while there are none it is seldom done.
        if self._calls_on_trust > 0:
            self._calls_on_trust -= 1
            try:
                return self._jitted(*args, **kwargs)
            except ValueError:
                if not any(map(self._is_elsewhere, jax.tree.leaves((args, kwargs)))):
                    raise
        return self._call_with_care(args, kwargs)

    def _call_with_care(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        elsewhere = [i for i, x in enumerate(leaves) if self._is_elsewhere(x)]
        self._calls_on_trust = 0 if elsewhere else _CALLS_ON_TRUST
        if elsewhere:
            for i in elsewhere:
                leaves[i] = self._moved(leaves[i])
            args, kwargs = jax.tree.unflatten(tree, leaves)
        if self._has_results is None and not internals.is_jit_disabled():
            self._has_results = bool(jax.tree.leaves(self._jitted.eval_shape(*args, **kwargs)))
        if self._has_results:
            return self._jitted(*args, **kwargs)
        self._calls_on_trust = 0
        with jax.default_device(*self._devices):
            return self._jitted(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        """`lower`, `trace`, `eval_shape`, `clear_cache` and the rest are the jitted function's."""
        return getattr(object.__getattribute__(self, "_jitted"), name)

    def _is_elsewhere(self, x: Any) -> bool:
        """Whether it is an array on another device. JAX moves one slowly, or not at all if it is committed."""
        return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.devices() != self._devices

    def _moved(self, x: Any) -> Any:
        is_plain = isinstance(x.dtype, np.dtype) and not x.weak_type
        return np.asarray(x) if is_plain else jax.device_put(x, self._sharding)
