"""`hlow.jit`'s function: one of JAX's own, with a mark that places it, and a quick way in for other devices' arrays."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import config, core, mesh, tree_util, util
from jax._src.array import ArrayImpl
from jax._src.interpreters import pxla
from jaxlib import _jax, xla_client

from hlow.jax.internals import placement
from hlow.jax.internals.backends import jax_device

_take_donation = jax.jit(lambda x: x, donate_argnums=0)


def jit(function: Callable[..., Any], device: str, arguments: dict[str, Any]) -> Any:
    placement.install()
    arguments = {name: value for name, value in arguments.items() if name != "inline"}  # which would lose the mark
    arguments["compiler_options"] = {**(arguments.get("compiler_options") or {}), placement.MARK: device}
    marked: Any = jax.jit(function, **arguments)
    info = marked._jit_info
    calls = _Calls(marked, device)
    jitted = _jax.pjit(
        util.fun_name(function),
        functools.update_wrapper(functools.partial(calls.without_jit), function, updated=()),  # for its signature
        calls.on_cache_miss,
        info.static_argnums,
        info.static_argnames,
        pxla.JitGlobalCppCacheKeys(),
        tree_util.dispatch_registry,
        pxla.cc_shard_arg,
    )
    vars(jitted).update(vars(marked), clear_cache=functools.partial(_clear_caches, weakref.ref(jitted), marked))
    return jitted


def _clear_caches(reference: Any, marked: Any) -> None:
    if (jitted := reference()) is not None:
        jitted._clear_cache()
    marked.clear_cache()


class _Calls:
    """The calls that jaxlib leaves to Python."""

    def __init__(self, marked: Any, device: str) -> None:
        self._marked, self._device = marked, device
        info = marked._jit_info
        self._static = {*info.static_argnums, *info.static_argnames}
        self._donated = {*info.donate_argnums, *info.donate_argnames}
        given = [each for each in info.in_shardings_leaves if isinstance(each, jax.sharding.Sharding)]
        self._matches_shardings = any(each.num_devices > 1 or each.memory_kind != "device" for each in given)

    def on_cache_miss(self, /, *args: Any, **kwargs: Any) -> Any:
        """The results, and what jaxlib needs to make such a call with no Python.

        It is told nothing of a call with arrays on other devices: it would copy them slowly, and never donate them.
        """
        if not core.trace_state_clean() or not (transferred := self._transferred(args, kwargs, _view_or_copy)):
            return self._marked._cache_miss(*args, **kwargs)
        args, kwargs, donations = transferred
        results = self._marked(*args, **kwargs)
        for array, copy in donations:
            if copy.is_deleted() and not array.is_deleted():
                _donate(array)
        return results, None, False

    def without_jit(self, /, *args: Any, **kwargs: Any) -> Any:
        """Under `jax.disable_jit`, each op runs on hlow."""
        args, kwargs, _ = self._transferred(args, kwargs, _copy) or (args, kwargs, None)
        device, sharding = _place_of(self._device)
        for leaf in jax.tree.leaves((args, kwargs)):
            if type(leaf) is core.Ref:
                placement.move_ref(leaf, sharding)
        with jax.default_device(device):
            return self._marked._fun(*args, **kwargs)

    def _transferred(self, args: Any, kwargs: Any, transfer: Any) -> tuple[Any, Any, list[tuple[Any, Any]]] | None:
        """The arguments with their arrays on hlow, and each donated array with its copy; or None to leave them be."""
        if self._matches_shardings or not mesh.get_concrete_mesh().empty:
            return None  # JAX must see how the arrays themselves are sharded
        device, sharding = _place_of(self._device)
        numbered, named, donations = [*args], {**kwargs}, []
        has_moved = may_gather = False
        for key, value in (*enumerate(args), *kwargs.items()):
            if key in self._static or (type(key) is int and key - len(args) in self._static):
                continue
            leaves, tree = ([value], None) if type(value) is ArrayImpl else tree_util.default_registry.flatten(value)
            for i, x in enumerate(leaves):
                if (present := _devices_of(x)) is None or present == (device,):
                    continue
                if len(present) > 1 and not may_gather:
                    if placement.has_shard_map(self._marked.trace(*args, **kwargs).jaxpr):
                        return None
                    may_gather = True
                has_moved = True
                if key in self._donated:
                    leaves[i] = _copy(x, device, sharding)
                    donations.append((x, leaves[i]))
                else:
                    leaves[i] = transfer(x, device, sharding)
            if has_moved:
                holder: Any = numbered if type(key) is int else named
                holder[key] = leaves[0] if tree is None else tree.unflatten(leaves)
        return (numbered, named, donations) if has_moved else None


def _donate(array: Any) -> None:
    """Delete an array unless NumPy is viewing it. Only its own client knows that, and tells by taking a donation."""
    with jax.default_device(_devices_of(array)[0]), jax.debug_infs(False):
        _take_donation(array)


def _devices_of(x: Any) -> Any:
    """Where an array is, which is nowhere yet for a tracer; or None if it is not to be copied."""
    if type(x) is ArrayImpl:
        return x._sharding._device_assignment
    if isinstance(x, core.Tracer):  # with `jit` enabled, one that gets here has escaped, and JAX will say so
        return () if config.disable_jit.value and isinstance(x, jax.Array) else None
    is_key = hasattr(x, "_base_array") and not config.debug_key_reuse.value  # a copy would hide that it has been used
    return _devices_of(x._base_array) if is_key else None


def _view_or_copy(x: Any, device: Any, sharding: Any) -> Any:
    """jaxlib takes in a NumPy array quickest, so use one if it has the very same type in JAX."""
    aval = x.aval
    if type(x) is ArrayImpl and not aval.weak_type and (aval.dtype.itemsize <= 4 or config.enable_x64.value):
        return np.asarray(x)
    return _copy(x, device, sharding)


def _copy(x: Any, device: Any, sharding: Any) -> Any:
    if isinstance(x, core.Tracer):
        return jax.device_put(x, device)
    if type(x) is not ArrayImpl:  # random keys
        return type(x)(x._impl, _copy(x._base_array, device, sharding))
    aval = x.aval if x.aval.sharding.mesh.empty else core.ShapedArray(x.shape, x.dtype, x.weak_type)
    return xla_client.batched_device_put(aval, sharding, [np.asarray(x)], [device], True, enable_x64=True)


@util.cache(trace_context_in_key=False)  # type: ignore[untyped-decorator]
def _place_of(device: str) -> tuple[Any, Any]:
    """JAX's device and a sharding on it, remembered for as long as JAX keeps its back ends."""
    there = jax_device(device)
    return there, placement.sharding_on(there)
