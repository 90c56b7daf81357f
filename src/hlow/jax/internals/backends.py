"""Starting hlow's platforms, and lowering and compiling for them."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax._src import compiler, dtypes, source_info_util, xla_bridge
from jax._src.export import _export
from jax._src.interpreters import mlir
from jax._src.lax import linalg
from jaxlib import _profiler, xla_client

from hlow.jax.internals import NAME, executables, wrap
from hlow.jax.internals.lowering_notes import lower_with_notes
from hlow.jax.platforms import Platform
from hlow.jax.profiler import make_profiler_api
from hlow.runtime.devices import choose_device

# Primitives whose CPU rule works around XLA, or calls a library of its; hlow does better with the general rule.
_GENERAL_RULES = frozenset(
    {"dot_general", "conv_general_dilated", "select_and_scatter_add", "threefry2x32"}
    | {"cholesky", "triangular_solve", "bcsr_dot_general"}
)
# Its CUDA rule is one custom call, which hlow makes a few selects; the general rule is a loop of scatters.
_PIVOTS = linalg.lu_pivots_to_permutation_p
_platforms: dict[str, Platform] = {}
_lock = threading.RLock()


def jax_device(device: str | None) -> Any:
    """The JAX device for one of hlow's. Its platform is started if need be, whatever `JAX_PLATFORMS` says."""
    device = choose_device(device)
    default = _platforms[NAME].device if NAME in _platforms else choose_device()
    name = NAME if device == default else re.sub(r"\W", "_", f"{NAME}_{device}")
    backends = xla_bridge.backends()
    with _lock:
        if name not in backends:
            backends[name] = start(name, device)
    return backends[name].devices()[0]


def device_of(platform: str) -> str | None:
    """The device behind a JAX platform, if it is one of hlow's."""
    return _platforms[platform].device if platform in _platforms else None


def start_if_missing(platform: str) -> None:
    """Start hlow when it is first asked for; and beside it JAX's `cpu`, where callbacks get their arguments."""
    if platform == NAME and NAME not in xla_bridge.backends():
        jax_device(None)
    elif platform == "cpu" and _platforms:
        backends = xla_bridge.backends()
        with _lock:
            if "cpu" not in backends:
                backends["cpu"] = xla_bridge._init_backend("cpu")


def mlir_of_hlo(text: str) -> Any:
    """HLO text as XLA converts it, which is the only form that its clients compile."""
    xla: Any = xla_client
    proto = xla.hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    return xla._xla.mlir.xla_computation_to_mlir_module(xla.XlaComputation(proto))


def lower(traced: Any) -> tuple[Any, Sequence[Any]]:
    """The MLIR module of a traced function, with a parameter for each argument, used or not; and its callbacks."""
    prepare_jax()
    traced._params = {**traced._params, "keep_unused": True}
    # XLA must be able to run this module too.
    portable: Any = ((_PIVOTS, mlir._lowerings[_PIVOTS].rule),)
    parameters = mlir.LoweringParameters(override_lowering_rules=portable)
    lowered = traced.lower(lowering_platforms=(NAME,), _private_parameters=parameters)
    return lowered.compiler_ir(), lowered._lowering.compile_args["host_callbacks"]


def start(name: str = NAME, device: str | None = None) -> Any:
    prepare_jax()
    if name not in _platforms:
        _platforms[name] = Platform(name, choose_device(device), max(xla_bridge.num_cpu_devices.value, 1))
        xla_bridge._nonexperimental_plugins.add(name)
        xla_client.load_pjrt_plugin_with_c_api(name, _platforms[name].api)
    return xla_bridge.make_pjrt_c_api_client(name)


@functools.cache
def prepare_jax() -> None:
    xla_bridge._nonexperimental_plugins.add(NAME)
    wrap(mlir, "lower_jaxpr_to_module", _lower_module)
    wrap(compiler, "backend_compile_and_load", _compile_and_load)
    executables.install(lambda client: client.platform in _platforms)
    wrap(xla_client, "batched_device_put", _device_put)
    wrap(_export, "default_export_platform", lambda original: "cpu" if original() == NAME else original())
    _profiler.register_plugin_profiler(make_profiler_api())
    source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)))  # ops name the user's lines


def _device_put(original: Any, aval: Any, sharding: Any, shards: Any, devices: Any, *args: Any, **kwargs: Any) -> Any:
    """Keep a 64-bit array whole on its way to or from hlow. Between clients jaxlib would cut it, when x64 is off."""
    if dtypes.canonicalize_dtype(aval.dtype, allow_extended_dtype=True) != aval.dtype:
        sources = [device for shard in shards if isinstance(shard, jax.Array) for device in shard.devices()]
        if any(device_of(device.platform) for device in (*sources, *devices)):
            kwargs["enable_x64"] = True
    return original(aval, sharding, shards, devices, *args, **kwargs)


def _lower_module(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Lower for hlow as for the CPU, for which JAX and its users' libraries have a rule for everything."""
    platforms = tuple(kwargs["platforms"])
    if len(platforms) == 1 and (platforms[0] == NAME or platforms[0] in _platforms):
        parameters = kwargs["lowering_parameters"]
        rules = (*(parameters.override_lowering_rules or ()), *_own_rules())
        with_rules = dataclasses.replace(parameters, override_lowering_rules=rules)
        kwargs.update(platforms=("cpu",), backend=None, lowering_parameters=with_rules)
        return lower_with_notes(original, *args, jax_parameters=parameters, **kwargs)
    return original(*args, **kwargs)


def _own_rules() -> Iterator[tuple[Any, Any]]:
    for primitive, entry in list(mlir._platform_specific_lowerings[NAME].items()):
        yield primitive, entry.rule
    for primitive in list(mlir._platform_specific_lowerings["cpu"]):
        if primitive.name in _GENERAL_RULES and primitive in mlir._lowerings:
            yield primitive, mlir._lowerings[primitive].rule
    yield _PIVOTS, mlir._platform_specific_lowerings["cuda"][_PIVOTS].rule
    if pallas := getattr(sys.modules.get("jax._src.pallas.pallas_call"), "pallas_call_p", None):
        yield pallas, functools.partial(_lower_pallas, mlir._lowerings[pallas].rule)


def _lower_pallas(rule: Any, *args: Any, interpret: Any, **params: Any) -> Any:
    if not interpret:
        warnings.warn("hlow runs a Pallas kernel in its interpret mode", stacklevel=1)
    return rule(*args, interpret=interpret or True, **params)


def _compile_and_load(
    original: Any, backend: Any, module: Any, executable_devices: Any, options: Any, host_callbacks: Any, **saved: bytes
) -> Any:
    platform = _platforms.get(backend.platform)
    if platform is None:
        return original(backend, module, executable_devices, options, host_callbacks)
    chosen = dict(options.env_option_overrides)
    executable, loaded = platform.compile(
        module,
        [device.id for device in executable_devices],
        host_callbacks,
        chosen,
        lambda stub: original(backend, stub, executable_devices, options, ()),
        **saved,
    )
    executables.remember(executable, loaded, module, chosen, has_callbacks=bool(host_callbacks))
    return executable
