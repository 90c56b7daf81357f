"""Device placement: which of JAX's computations run on hlow, when it is not the default.

`hlow.jit` leaves a mark among its compiler options, which every transformation carries along and every cache has in its
key. As JAX lowers a computation that holds a mark, this puts hlow's devices in place of those that JAX would choose.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax._src import core, dispatch, pjit, stages, util
from jax._src.interpreters import partial_eval, pxla
from jax._src.named_sharding import UNSPECIFIED
from jax._src.shard_map import shard_map_p
from jax._src.sharding_impls import GSPMDSharding
from jax.sharding import Mesh, NamedSharding

from hlow.errors import UnsupportedError
from hlow.jax.internals import wrap
from hlow.jax.internals.backends import device_of, jax_device, prepare_jax

MARK = "hlow_device"
Devices = tuple[Any, ...]
_chosen: ContextVar[Devices] = ContextVar("chosen", default=())  # for the computation that is being lowered


@functools.cache
def install() -> None:
    prepare_jax()
    wrap(pxla, "lower_sharding_computation", _lower)
    wrap(pxla, "_get_and_check_device_assignment", _assign_devices)
    wrap(pxla, "check_array_xla_sharding_layout_match", _check_arguments)
    staging: Any = partial_eval.custom_staging_rules
    staging[pjit.jit_p] = functools.partial(_stage, staging[pjit.jit_p])
    pxla.shard_arg_handlers[core.Ref] = functools.partial(_move_refs, pxla.shard_arg_handlers[core.Ref])


def sharding_on(device: Any) -> Any:
    make = getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
    return make(device)


def devices_of(sharding: Any) -> Devices:
    """Empty if the sharding leaves them open."""
    is_concrete = isinstance(sharding, jax.sharding.Sharding) and sharding._is_concrete
    return tuple(sharding._device_assignment) if is_concrete else ()


class _OnlyMark(tuple[Any, ...]):
    """Compiler options that count as none, since JAX allows a nested `jit` none."""

    def __bool__(self) -> bool:
        return False


def _stage(original: Any, *args: Any, compiler_options_kvs: Any, **params: Any) -> Any:
    if _marks_among(compiler_options_kvs):
        compiler_options_kvs = _without_mark(compiler_options_kvs) or _OnlyMark(compiler_options_kvs)
    return original(*args, compiler_options_kvs=compiler_options_kvs, **params)


def _without_mark(options: Iterable[tuple[str, Any]]) -> tuple[tuple[str, Any], ...]:
    return tuple(option for option in options if option[0] != MARK)


def _marks_among(options: Iterable[tuple[str, Any]]) -> frozenset[str]:
    return frozenset(value for name, value in options if name == MARK)


@util.weakref_lru_cache
def _marks_within(jaxpr: Any) -> frozenset[str]:
    calls = [eqn.params["compiler_options_kvs"] for eqn in jaxpr.eqns if eqn.primitive is pjit.jit_p]
    return frozenset().union(*map(_marks_among, calls), *map(_marks_within, core.subjaxprs(jaxpr)))


@util.weakref_lru_cache
def has_shard_map(jaxpr: Any) -> bool:
    return any(eqn.primitive is shard_map_p for eqn in jaxpr.eqns) or any(map(has_shard_map, core.subjaxprs(jaxpr)))


def _lower(original: Any, jaxpr: Any, api: str, name: str, ins: Any, outs: Any, *rest: Any, **settings: Any) -> Any:
    marks = _marks_among(settings["compiler_options_kvs"]) | _marks_within(jaxpr)
    settings["compiler_options_kvs"] = _without_mark(settings["compiler_options_kvs"])

    def lower(devices: Devices, ins: Any, outs: Any, mesh: Any) -> Any:
        token = _chosen.set(devices)
        try:
            return original(jaxpr, api, name, ins, outs, *rest, **{**settings, "context_mesh": mesh})
        finally:
            _chosen.reset(token)

    mesh = settings["context_mesh"]
    if marks and not settings["lowering_parameters"].for_export:
        if len(marks) > 1:
            raise ValueError(f"{name} is one computation, and has hlow.jit for both {' and '.join(sorted(marks))}")
        return _lower_on(jax_device(*marks), lower, jaxpr, ins, outs, mesh)
    try:
        return lower((), ins, outs, mesh)
    except stages.DeviceAssignmentMismatchError:
        # What is computed from hlow's arrays runs on hlow, also where they meet another back end's, as in a gradient.
        refs = [x.sharding for x in jaxpr.consts if isinstance(x, core.Ref)]
        places = set(filter(None, map(devices_of, (*ins, *refs))))
        ours = [devices for devices in places if device_of(devices[0])]
        if len(ours) != 1 or len(places) == 1:
            raise
    return _lower_on(ours[0][0], lower, jaxpr, ins, outs, mesh)


def _lower_on(device: Any, lower: Any, jaxpr: Any, ins: Sequence[Any], outs: Sequence[Any], mesh: Any) -> Any:
    home = tuple(mesh.devices.flat) if isinstance(mesh, Mesh) and not mesh.empty else ()
    devices = _counterparts(home or _mesh_devices_of(jaxpr, ins), device)
    # With every argument's place given, one executable serves wherever they come from.
    open_place = sharding_on(device) if len(devices) == 1 else UNSPECIFIED
    open_places = [UNSPECIFIED if aval is core.abstract_token else open_place for aval in jaxpr.in_avals]
    computation = lower(
        devices,
        tuple(_moved(sharding, devices) or place for sharding, place in zip(ins, open_places)),
        tuple(_moved(sharding, devices) or UNSPECIFIED for sharding in outs),
        _mesh_on(mesh, devices) if home else mesh,
    )
    settings = computation.compile_args
    settings["committed"] = True
    for name in "in_shardings", "out_shardings", "intermediate_shardings":  # with those that JAX found in the jaxpr
        settings[name] = tuple(_moved(sharding, devices) or sharding for sharding in settings[name])
    if any(place and place != devices for place in (home, *map(devices_of, outs))):
        computation.compile = functools.partial(_compile_and_deliver, computation.compile, outs, home)
    return computation


def _mesh_devices_of(jaxpr: Any, ins: Sequence[Any]) -> Devices:
    """The devices that the program itself is sharded over. Arguments that merely lie on several are gathered."""
    inner = [sharding for sharding, _ in dispatch.get_intermediate_shardings(jaxpr)]
    if not has_shard_map(jaxpr):
        ins = [sharding for sharding in ins if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes]
    return max(map(devices_of, (*inner, *ins)), key=len, default=())


def _counterparts(devices: Devices, device: Any) -> Devices:
    """As many devices, on the platform of `device`."""
    if len(devices) <= 1:
        return (device,)
    if devices[0].client is device.client:
        return devices
    if len(devices) > len(ours := device.client.devices()):
        raise UnsupportedError(f"the mesh has {len(devices)} devices, and hlow {len(ours)}; set JAX_NUM_CPU_DEVICES")
    return tuple(ours[: len(devices)])


def _mesh_on(mesh: Any, devices: Devices) -> Any:
    return Mesh(np.reshape(devices, mesh.devices.shape), mesh.axis_names, mesh.axis_types)


def _moved(sharding: Any, devices: Devices) -> Any:
    """The same sharding on other devices, or None if it has no meaning there."""
    present = devices_of(sharding)
    if present == devices or (not present and isinstance(sharding, NamedSharding)):
        return sharding
    if len(present) == len(devices) and isinstance(sharding, NamedSharding):
        return NamedSharding(_mesh_on(sharding.mesh, devices), sharding.spec)
    if len(present) == len(devices) and isinstance(sharding, GSPMDSharding):
        return GSPMDSharding(devices, sharding._hlo_sharding)
    return sharding_on(*devices) if present and len(devices) == 1 else None


def _assign_devices(original: Any, shardings: Iterable[tuple[Any, Any, Any]], mesh: Any) -> Any:
    if devices := _chosen.get():
        whole = GSPMDSharding.get_replicated(devices), stages.MismatchType.OUT_SHARDING, None
        shardings = [whole, *((_moved(sharding, devices) or sharding, *why) for sharding, *why in shardings)]
    return original(shardings, mesh)


def _compile_and_deliver(compile: Any, outs: Sequence[Any], home: Devices, *args: Any, **kwargs: Any) -> Any:
    """An executable that copies its results to where `out_shardings`, or else the current mesh, wants them."""
    executable = compile(*args, **kwargs)
    run, made = executable.build_unsafe_call(), executable._out_shardings
    defaults = [_moved(own, home) or own for own in made] if home else made
    wanted = [out if devices_of(out) else default for out, default in zip(outs, defaults)]
    executable._out_shardings = [*wanted, *made[len(wanted) :]]
    executable._unsafe_call = lambda *arrays: jax.device_put(run(*arrays), wanted)
    return executable


def _crosses(array: Any, sharding: Any) -> bool:
    """Whether to put it there is to move it between one of hlow's platforms and another."""
    devices = devices_of(getattr(array, "sharding", None)) + devices_of(sharding)
    return len({device.client for device in devices}) > 1 and any(map(device_of, devices))


def _check_arguments(original: Any, arrays: Sequence[Any], shardings: Sequence[Any], *rest: Any) -> None:
    """Arrays pass to and from hlow for what was compiled ahead of time, too."""
    original([None if _crosses(x, to) else x for x, to in zip(arrays, shardings)], shardings, *rest)


def _move_refs(original: Any, refs: Sequence[Any], shardings: Sequence[Any], *rest: Any) -> Any:
    for ref, sharding in zip(refs, shardings):
        move_ref(ref, sharding)
    return original(refs, shardings, *rest)


def move_ref(ref: Any, sharding: Any) -> None:
    """A `Ref` is updated in place, so it goes to the device that updates it, and stays."""
    source, target = devices_of(ref.sharding), devices_of(sharding)
    if source != target and any(map(device_of, (*source, *target))):
        ref._refs._buf = jax.device_put(ref._refs._buf, sharding)
