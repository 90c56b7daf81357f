"""What JAX keeps for XLA's CPU by other signs than the platform's name: string arrays, colocated Python, HLO passes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any

import jax
from jax._src import api, lib

from hlow.errors import UnsupportedError
from hlow.jax.internals import stands_in_for, wrap

_COLOCATED = "jax.experimental.colocated_python.serialization"


def install(device_of: Callable[[Any], str | None]) -> None:
    """`device_of` names the device of hlow's that a JAX device's platform is for, if any."""

    def check_strings(original: Any, where: Any) -> None:
        """jaxlib keeps strings itself, for any client; but JAX wants the `device_kind` to be `cpu`."""
        device = next(iter(where.device_set)) if isinstance(where, jax.sharding.Sharding) else where
        if not (isinstance(device, jax.Device) and device.platform == "cpu" and device_of(device)):
            original(where)

    wrap(api, "_check_string_compatible_sharding", check_strings)
    if stands_in_for("cpu"):
        if _COLOCATED in sys.modules:
            _list_devices(sys.modules[_COLOCATED])
        else:  # to import it here would import `jax.extend`, and so make JAX trace again
            sys.meta_path.insert(0, _PostImportHook)
        if passes := getattr(lib, "_xla", None):
            wrap(passes, "register_xla_transform", _refuse_pass)
            wrap(passes, "register_xla_transform_c_api", _refuse_pass)


class _PostImportHook:
    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> Any:
        def execute(original: Any, module: Any) -> None:
            original(module)
            _list_devices(module)

        if spec := PathFinder.find_spec(name, path) if name == _COLOCATED else None:
            wrap(spec.loader, "exec_module", execute)
        return spec


def _list_devices(colocated: Any) -> None:
    wrap(colocated, "_get_cpu_device_map", lambda _: {device.id: device for device in jax.devices("cpu")})


def _refuse_pass(*_: Any) -> None:
    raise UnsupportedError("hlow cannot run a pass that is registered with jax.extend.xla, which is on XLA's own HLO")
