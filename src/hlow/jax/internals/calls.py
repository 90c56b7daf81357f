"""`hlow.jit`'s function: one of JAX's own, with a mark that places it, and a quick way in for other devices' arrays."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import config, core, dtypes, mesh, tree_util, util
from jax._src.array import ArrayImpl
from jax._src.interpreters import pxla
from jax._src.lib import _jax, xla_client

from hlow.jax.internals import placing
from hlow.jax.internals.backends import jax_device


def jit(function: Callable[..., Any], device: str, arguments: dict[str, Any]) -> Any:
    placing.install()
    arguments = {name: value for name, value in arguments.items() if name != "inline"}  # which would lose the mark
    arguments["compiler_options"] = {**(arguments.get("compiler_options") or {}), placing.MARK: device}
    marked: Any = jax.jit(function, **arguments)
    info, calls = marked._jit_info, _Calls(marked, device)
    jitted = _jax.pjit(
        util.fun_name(function),
        calls.without_jit,
        calls.on_cache_miss,
        info.static_argnums,
        info.static_argnames,
        pxla.JitGlobalCppCacheKeys(),
        tree_util.dispatch_registry,
        pxla.cc_shard_arg,
    )
    vars(jitted).update(vars(marked), clear_cache=functools.partial(_clear_caches, weakref.proxy(jitted), marked))
    return jitted


def _clear_caches(jitted: Any, marked: Any) -> None:
    jitted._clear_cache()
    marked.clear_cache()


class _Calls:
    """The calls that jaxlib leaves to Python."""

    def __init__(self, marked: Any, device: str) -> None:
        self._marked, self._device, info = marked, device, marked._jit_info
        self._static = {*info.static_argnums, *info.static_argnames}
        self._donates = bool(info.donate_argnums or info.donate_argnames)
        given = [each for each in info.in_shardings_leaves if isinstance(each, jax.sharding.Sharding)]
        self._matches_shardings = any(each.num_devices > 1 or each.memory_kind != "device" for each in given)

    def on_cache_miss(self, /, *args: Any, **kwargs: Any) -> Any:
        """The results, and what jaxlib needs to make such a call with no Python.

        It is told nothing of a call with arrays on other devices: it would copy them slowly, and never donate them.
        """
        copies, args, kwargs = self._brought_over(args, kwargs, _copy if self._donates else _view_or_copy)
        if not copies:
            return self._marked._cache_miss(*args, **kwargs)
        results = self._marked(*args, **kwargs)
        for array, copy in copies if self._donates else ():
            if copy.is_deleted():
                array.delete()
        return results, None, False

    def without_jit(self, /, *args: Any, **kwargs: Any) -> Any:
        """Under `jax.disable_jit`, each op runs on hlow."""
        _, args, kwargs = self._brought_over(args, kwargs, _copy)
        with jax.default_device(_place_of(self._device)[0]):
            return self._marked._fun(*args, **kwargs)

    def _brought_over(self, args: Any, kwargs: Any, bring: Any) -> tuple[list[tuple[Any, Any]], Any, Any]:
        """Each array on another device with its copy, and the arguments with those copies in them."""
        if self._matches_shardings or not core.trace_state_clean() or not mesh.get_concrete_mesh().empty:
            return [], args, kwargs  # JAX must see the arrays themselves
        leaves, tree = tree_util.default_registry.flatten(
            self._dynamic(args, kwargs) if self._static else (args, kwargs)
        )
        (device, sharding), copies = _place_of(self._device), []
        for i, x in enumerate(leaves):
            if _is_copied(x) and (present := x.sharding.device_set) != {device}:
                if len(present) > 1 and placing.maps_shards(self._marked.trace(*args, **kwargs).jaxpr):
                    return [], args, kwargs
                leaves[i] = bring(x, device, sharding)
                copies.append((x, leaves[i]))
        if not copies:
            return [], args, kwargs
        new_args, new_kwargs = tree.unflatten(leaves)
        if self._static:
            new_args = [new_args.get(i, x) for i, x in enumerate(args)]
        return copies, new_args, {**kwargs, **new_kwargs}

    def _dynamic(self, args: Any, kwargs: Any) -> tuple[dict[int, Any], dict[str, Any]]:
        numbered = {i: x for i, x in enumerate(args) if self._static.isdisjoint((i, i - len(args)))}
        return numbered, {name: x for name, x in kwargs.items() if name not in self._static}


def _is_copied(x: Any) -> bool:
    """A key's copy would hide that the key has been used."""
    return type(x) is ArrayImpl or (hasattr(x, "_base_array") and not config.debug_key_reuse.value)


def _view_or_copy(x: Any, device: Any, sharding: Any) -> Any:
    """jaxlib takes in a NumPy array quickest, so use one if it has the very same type in JAX."""
    if type(x) is ArrayImpl and not (aval := x.aval).weak_type and dtypes.canonicalize_dtype(aval.dtype) == aval.dtype:
        return np.asarray(x)
    return _copy(x, device, sharding)


def _copy(x: Any, device: Any, sharding: Any) -> Any:
    if type(x) is not ArrayImpl:  # random keys
        return type(x)(x._impl, _copy(x._base_array, device, sharding))
    aval = x.aval if x.aval.sharding.mesh.empty else core.ShapedArray(x.shape, x.dtype, x.weak_type)
    return xla_client.batched_device_put(aval, sharding, [np.asarray(x)], [device], True, enable_x64=True)


@util.cache(trace_context_in_key=False)  # which is cleared with JAX's back ends
def _place_of(device: str) -> tuple[Any, Any]:
    there = jax_device(device)
    return there, placing.sharding_on(there)
