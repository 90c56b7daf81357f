"""Starting hlow's platforms, and lowering and compiling for them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import re
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import compilation_cache, compiler, config, distributed, dtypes, source_info_util, xla_bridge
from jax._src.export import _export
from jax._src.interpreters import mlir
from jax._src.lax import lax, linalg
from jaxlib import _jax, _profiler, xla_client  # type: ignore[attr-defined]

from hlow.jax.internals import (
    NAME,
    cross_host,
    dlpack,
    executables,
    ffi,
    host_devices,
    inspectors,
    is_default_platform,
    stands_in_for,
    wrap,
)
from hlow.jax.internals.lowering_notes import is_jaxs_own, lower_with_notes
from hlow.jax.platforms import Platform, local_devices
from hlow.jax.profiler import make_profiler_api
from hlow.runtime.collectives.joining import JobDevice, devices_of_job
from hlow.runtime.devices import choose_device

# Primitives whose CPU rule works around XLA, or calls a library of its; hlow does better with the general rule.
_GENERAL_RULES = frozenset(
    {"dot_general", "conv_general_dilated", "select_and_scatter_add", "threefry2x32"}
    | {"cholesky", "triangular_solve", "bcsr_dot_general"}
)
# Its CUDA rule is one custom call, which hlow makes a few selects; the general rule is a loop of scatters.
_PIVOTS = linalg.lu_pivots_to_permutation_p
_platforms: weakref.WeakKeyDictionary[Any, Platform] = weakref.WeakKeyDictionary()  # by client
_plugin_numbers = itertools.count()
_lock = threading.RLock()


def jax_device(device: str | None) -> Any:
    """The JAX device for one of hlow's. Its platform is started if need be, whatever `JAX_PLATFORMS` says."""
    xla_bridge.backends()
    return client_for(choose_device(device)).local_devices()[0]


def device_of(device: Any) -> str | None:
    """The name of the device that a JAX device's platform was started for, if that is one of hlow's."""
    platform = _platforms.get(device.client)
    return platform.device if platform else None


def device_behind(platform: str) -> str:
    """Which of hlow's devices `hlow`, `cpu` or `cuda` means."""
    started = xla_bridge._backends.get(NAME)
    default = _platforms[started].device if started else choose_device()
    return default if platform in (NAME, _xla_name_of(default)) else choose_device(platform)


def client_for(device: str) -> Any:
    """JAX's client for a device. One that is started here is listed among JAX's back ends."""
    with _lock:
        name = _xla_name_of(device)
        if not stands_in_for(name) or device != device_behind(name):
            name = NAME if device == device_behind(NAME) else re.sub(r"\W", "_", f"{NAME}_{device}")
        if name not in xla_bridge._backends:
            xla_bridge._backends[name] = _new_client(name, device)
        return xla_bridge._backends[name]


def xla_cpu_client() -> Any:
    """XLA's own CPU client, even where hlow has taken its place. JAX computes there on arrays put on its devices."""
    xla_bridge.backends()
    return _unlisted_xla_client() if stands_in_for("cpu") else xla_bridge.get_backend("cpu")


def start_if_missing(platform: str) -> None:
    """Start hlow when it is first asked for; and beside it JAX's `cpu`, where callbacks get their arguments."""
    if platform == NAME or (platform == "cpu" and _platforms):
        backends = xla_bridge.backends()
        with _lock:
            if platform not in backends:
                backends[platform] = xla_bridge._init_backend(platform)


def mlir_of_hlo(text: str) -> Any:
    """HLO text as XLA converts it, which is the only form that its clients compile."""
    xla: Any = xla_client
    proto = xla.hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    return xla._xla.mlir.xla_computation_to_mlir_module(xla.XlaComputation(proto))


def lower(traced: Any) -> tuple[Any, Sequence[Any]]:
    """The MLIR module of a traced function, with a parameter for each argument, used or not; and its callbacks."""
    prepare_jax()
    traced._params = {**traced._params, "keep_unused": True}
    # XLA must be able to run this module too, though its CPU cannot if there is a ragged dot.
    portable: Any = ((_PIVOTS, mlir._lowerings[_PIVOTS].rule),)
    parameters = mlir.LoweringParameters(override_lowering_rules=portable)
    lowered = traced.lower(lowering_platforms=(NAME,), _private_parameters=parameters)
    return lowered.compiler_ir(), lowered._lowering.compile_args["host_callbacks"]


_allow_cross_host_copies = functools.cache(lambda: cross_host.install(_platforms))
_unlisted_xla_client = functools.cache(xla_bridge.make_cpu_client)


def _xla_name_of(device: str) -> str:
    """The platform that libraries should take it for. The simulator's memory, for one, is the host's."""
    return "cuda" if device.startswith("cuda:") else "cpu"


def _new_client(name: str, device: str) -> Any:
    prepare_jax()
    plugin, platform = _load_plugin(name, device, _devices_for(device), distributed.global_state.process_id)
    client = xla_client.make_c_api_client(plugin)  # without `jax.distributed`'s service: MPI joins the processes
    _platforms[client] = platform
    return client


def _devices_for(device: str) -> tuple[JobDevice, ...]:
    """Only JAX's default platform spans a job. Any other may be started by one process alone."""
    job: Any = distributed.global_state
    names = local_devices(device, _host_device_count(), xla_bridge.CUDA_VISIBLE_DEVICES.value)
    if job.num_processes > 1 and is_default_platform() and device == device_behind(NAME):
        _allow_cross_host_copies()
        return devices_of_job(names, job.process_id, job.num_processes)
    return tuple(JobDevice(name, job.process_id) for name in names)


@functools.cache
def _load_plugin(name: str, device: str, devices: tuple[JobDevice, ...], process: int) -> tuple[str, Platform]:
    """jaxlib never unloads one, and knows each by a name that need not be its platform's."""
    plugin, platform = f"{NAME}/{name}/{next(_plugin_numbers)}", Platform(name, device, devices, process)
    platform.partition_call = _partition_call
    if name.startswith(NAME):
        xla_bridge._nonexperimental_plugins.add(name)
    xla_client.load_pjrt_plugin_with_c_api(plugin, platform.api)
    xla_client.initialize_pjrt_plugin(plugin)
    return plugin, platform


def _partition_call(*args: Any, **kwargs: Any) -> Any:
    from hlow.jax.internals.custom_partitioning import partition_call  # few programs need it

    return partition_call(*args, **kwargs)


def _host_device_count() -> int:
    flags = re.findall(r"--xla_force_host_platform_device_count=[\"']?(\d+)", os.environ.get("XLA_FLAGS", ""))
    count: int = xla_bridge.num_cpu_devices.value
    return max(int(flags[-1]) if flags and count < 0 else count, 1)


@functools.cache
def prepare_jax() -> None:
    xla_bridge._nonexperimental_plugins.add(NAME)
    wrap(mlir, "lower_jaxpr_to_module", _lower_module)
    kind: Any = xla_client.Client
    kind.compile_and_load = functools.partialmethod(_compile_and_load, kind.compile_and_load)
    wrap(compiler, "_get_cache_key", _jax_cache_key)
    executables.install(lambda client: client in _platforms)
    dlpack.install(device_of)
    host_devices.install(device_of)
    wrap(xla_client, "batched_device_put", _device_put)
    wrap(_export, "default_export_platform", _export_platform)
    _profiler.register_plugin_profiler(make_profiler_api())
    ffi.install()
    inspectors.install()
    source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)))  # ops name the user's lines


def _jax_cache_key(original: Any, options: Any, backend: Any, *args: Any, **kwargs: Any) -> Any:
    """JAX digests each module for its own cache even when that has no folder, which takes as long as a hit in ours."""
    cache: Any = compilation_cache
    is_needless = backend in _platforms and cache.is_cache_used(backend) and cache._get_cache(backend) is None
    return None if is_needless else original(options, backend, *args, **kwargs)


def _export_platform(original: Any) -> Any:
    return "cpu" if xla_bridge.get_backend() in _platforms else original()


def _device_put(original: Any, aval: Any, sharding: Any, shards: Any, devices: Any, *args: Any, **kwargs: Any) -> Any:
    """Keep a 64-bit array whole on its way to or from hlow. Between clients jaxlib would cut it, when x64 is off."""
    if dtypes.canonicalize_dtype(aval.dtype, allow_extended_dtype=True) != aval.dtype:
        sources = [device for shard in shards if isinstance(shard, jax.Array) for device in shard.devices()]
        if any(device_of(device) for device in (*sources, *devices)):
            kwargs["enable_x64"] = True
    return original(aval, sharding, shards, devices, *args, **kwargs)


def _lower_module(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Lower for hlow as for the CPU, for which JAX and its users' libraries have a rule for everything."""
    platforms, backend, parameters = tuple(kwargs["platforms"]), kwargs["backend"], kwargs["lowering_parameters"]
    is_to_run_here = backend in _platforms and platforms == (backend._raw_platform,) and not parameters.for_export
    if is_to_run_here or (len(platforms) == 1 and platforms[0].startswith(NAME)):
        is_eager_op = is_to_run_here and not parameters.override_lowering_rules and is_jaxs_own(args[1])
        is_alone = getattr(kwargs["axis_context"], "num_devices", None) == 1
        rules = (*(parameters.override_lowering_rules or ()), *_own_rules(is_private=is_eager_op and is_alone))
        if (_platforms[backend].device if is_to_run_here else device_behind(NAME)) == "cpu":
            rules += ((lax.ragged_dot_general_p, _lower_ragged_dot),)
        with_rules = dataclasses.replace(parameters, override_lowering_rules=rules)
        kwargs.update(platforms=("cpu",), backend=None, lowering_parameters=with_rules)
        return lower_with_notes(original, *args, jax_parameters=parameters, **kwargs)
    return original(*args, **kwargs)


def _own_rules(*, is_private: bool) -> Iterator[tuple[Any, Any]]:
    """A private module is one that no user reads, and that is not partitioned."""
    for primitive, entry in list(mlir._platform_specific_lowerings[NAME].items()):
        yield primitive, entry.rule
    for primitive in list(mlir._platform_specific_lowerings["cpu"]):
        if primitive.name == "threefry2x32" and is_private:
            yield (
                primitive,
                functools.partial(_lower_threefry, mlir._platform_specific_lowerings["cuda"][primitive].rule),
            )
        elif primitive.name in _GENERAL_RULES and primitive in mlir._lowerings:
            yield primitive, mlir._lowerings[primitive].rule
    yield _PIVOTS, mlir._platform_specific_lowerings["cuda"][_PIVOTS].rule
    if pallas := getattr(sys.modules.get("jax._src.pallas.pallas_call"), "pallas_call_p", None):
        yield pallas, functools.partial(_lower_pallas, mlir._lowerings[pallas].rule)


def _lower_ragged_dot(context: Any, *args: Any, **params: Any) -> Any:
    """As one op, for the CPU's grouped GEMM. JAX's rule multiplies by every group, but in dots that can be sharded."""
    if getattr(context.module_context.axis_context, "num_devices", 1) > 1:
        return mlir._lowerings[lax.ragged_dot_general_p].rule(context, *args, **params)
    return lax._ragged_dot_general_lower(context, *args, **params, platform="cpu")


def _lower_threefry(cuda_rule: Any, *args: Any) -> Any:
    """As one custom call. JAX takes longer to write out its rounds than hlow takes to compile a random initialiser."""
    with config.threefry_gpu_kernel_lowering(True):
        return cuda_rule(*args)


def _lower_pallas(rule: Any, *args: Any, interpret: Any, **params: Any) -> Any:
    if not interpret:
        warnings.warn("hlow runs a Pallas kernel in its interpret mode", stacklevel=1)
    return rule(*args, interpret=interpret or True, **params)


def _compile_and_load(client: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if client not in _platforms:
        return original(client, *args, **kwargs)
    return _compile_on_hlow(client, original, *args, **kwargs)


def _compile_on_hlow(
    client: Any,
    original: Any,
    computation: Any,
    executable_devices: Any,
    compile_options: Any = None,
    host_callbacks: Sequence[Any] = (),
    saved_code: bytes = b"",
) -> Any:
    """JAX gives an MLIR module. Others may give its text or bytecode, and a list of devices."""
    if isinstance(computation, str | bytes):
        code = computation.encode() if isinstance(computation, str) else computation
        computation = _jax.mlir.deserialize_portable_artifact(code, mlir.make_ir_context())
    devices = xla_client.DeviceList(tuple(executable_devices))
    ids = [device.id for device in devices]
    options = compile_options or compiler.get_compile_options(1, len(ids), np.array([ids]))
    chosen = dict(options.env_option_overrides)
    executable, loaded = _platforms[client].compile(
        computation,
        ids,
        host_callbacks,
        chosen,
        lambda stub: original(client, stub, devices, options),
        functools.partial(executables.open_envelope, client, devices),
        saved_code,
    )
    executables.remember(executable, loaded, chosen)
    return executable
