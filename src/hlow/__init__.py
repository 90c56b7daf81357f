"""A compiler for XLA programs (HLO, StableHLO and JAX functions), in pure Python."""

from __future__ import annotations

import atexit
import importlib
from typing import TYPE_CHECKING, Any

from hlow.errors import ArgumentError, DeviceError, ExecutionError, HlowError, ParseError, ShapeError, UnsupportedError
from hlow.system import installation
from hlow.system.launcher import end_job_after_early_error, launched_ranks

if TYPE_CHECKING:
    from hlow.api import compile
    from hlow.api.executable import Executable
    from hlow.backends.gpu.runtime.array import Array
    from hlow.frontends import load, parse
    from hlow.ir import Module
    from hlow.ir.builder import Builder
    from hlow.jax.api import jit, lower
    from hlow.options import Options
    from hlow.runtime.custom_calls.registry import register_custom_call
    from hlow.runtime.devices import device_put, devices
    from hlow.tools.export.aot import export

__version__ = "0.1.0"
__all__ = [
    "ArgumentError",
    "Array",
    "Builder",
    "DeviceError",
    "Executable",
    "ExecutionError",
    "HlowError",
    "Module",
    "Options",
    "ParseError",
    "ShapeError",
    "UnsupportedError",
    "compile",
    "device_put",
    "devices",
    "export",
    "jit",
    "load",
    "lower",
    "parse",
    "register_custom_call",
]

# Names are imported on first use, because every JAX process imports this package to find the plug-in.
_HOMES = {
    "Array": "backends.gpu.runtime.array",
    "Builder": "ir.builder",
    "Executable": "api.executable",
    "Module": "ir",
    "Options": "options",
    "compile": "api",
    "device_put": "runtime.devices",
    "devices": "runtime.devices",
    "export": "tools.export.aot",
    "jit": "jax.api",
    "load": "frontends",
    "lower": "jax.api",
    "parse": "frontends",
    "register_custom_call": "runtime.custom_calls.registry",
}

atexit.register(end_job_after_early_error)
if launched_ranks():  # Python runs no `hlow.pth` from a folder that is only on PYTHONPATH
    importlib.import_module("_hlow_startup")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'hlow' has no attribute {name!r}")
        installation.check_system()

        def load() -> Any:
            value = globals()[name] = getattr(importlib.import_module(f"hlow.{_HOMES[name]}"), name)
            return value

        try:
            return load()
        except UnsupportedError:  # without JAX only a call fails, so that `help(hlow)` and `import *` work
            return lambda *args, **kwargs: load()(*args, **kwargs)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
