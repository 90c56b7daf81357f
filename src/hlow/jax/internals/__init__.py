"""Every use of JAX's private interface. This file is the plug-in's entry point.

Each JAX process runs it, whatever its release, so it relies on next to nothing until hlow is asked for.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hlow.errors import UnsupportedError
from hlow.system import installation

NAME = "hlow"
OLDEST, NEWEST = (0, 10), (0, 12)
_requests: set[frozenset[str]] = set()  # each list of platforms that this process has been given with hlow in it
early_targets: list[tuple[Any, ...]] = []  # what `jax.ffi` was given for the CPU before JAX started
early_types: list[tuple[Any, ...]] = []


def initialize() -> None:
    """What JAX calls as it starts. Unless hlow is asked for, this only notes its name and reads the FFI's lists."""
    from jax._src import xla_bridge

    # A release that lacks any of these is one that hlow refuses, by whichever of them it has.
    with suppress(AttributeError):
        # The first call for a back end is already under way, and this is the next function that it looks up.
        wrap(xla_bridge, "canonicalize_platform", _start_on_request)
    with suppress(AttributeError):
        wrap(xla_bridge, "_init_backend", _init_backend)
    with suppress(AttributeError, TypeError):
        _note_requests()
        if _requests:
            priority = 1000 if stands_in_for("cpu") else -1
            xla_bridge.register_backend_factory(NAME, _start, priority=priority, fail_quietly=False)
        xla_bridge._nonexperimental_plugins.add(NAME)  # so that lowering rules can be registered for it
    with suppress(AttributeError):  # XLA is about to take these, and does not give them back whole
        xla: Any = sys.modules.get("jaxlib.xla_client")
        early_targets.extend(xla._custom_callback.get("Host", ()))
        early_types.extend(xla._custom_type_id.get("Host", ()))


def request() -> None:
    """As if the process had been started with `JAX_PLATFORMS=hlow`. This does not import JAX."""
    os.environ["JAX_PLATFORMS"] = NAME
    _requests.add(frozenset({NAME}))


def stands_in_for(platform: str) -> bool:
    """Whether hlow takes the place of XLA's `cpu` or `cuda`: it does for good once it is asked for without that one."""
    return platform in ("cpu", "cuda") and any(platform not in request for request in _requests)


def is_default_platform() -> bool:
    """Whether JAX computes on hlow unless it is told otherwise."""
    from jax import config

    settings: Any = config
    _note_requests()
    first = (settings.jax_platforms or "").partition(",")[0]
    return first == NAME or stands_in_for(first or "cpu")


def check_support() -> None:
    """Call this before importing any other file of this package."""
    import jax

    installation.check_system()
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", jax.__version__)[:2])) <= NEWEST:
        oldest, newest = (".".join(map(str, each)) for each in (OLDEST, NEWEST))
        raise UnsupportedError(f"hlow works with JAX {oldest} to {newest}, and this is JAX {jax.__version__}")


def wrap(module: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Put `wrapper` in a function's place. It gets the original as its first argument."""
    original = getattr(module, name)
    if getattr(original, "func", None) is not wrapper:
        setattr(module, name, functools.partial(wrapper, original))


def _note_requests() -> None:
    from jax import config

    settings: Any = config
    lists = [settings.jax_platforms, settings.read("jax_platform_name"), os.environ.get("JAX_PLATFORMS")]
    with suppress(OSError):  # many scripts set the variable to `cpu` themselves; this is what they were started with
        lists += re.findall(r"(?:^|\0)JAX_PLATFORMS=([^\0]*)", os.fsdecode(Path("/proc/self/environ").read_bytes()))
    _requests.update(names for each in lists if NAME in (names := frozenset((each or "").split(","))))


def _init_backend(original: Any, platform: str) -> Any:
    from jax._src import xla_bridge

    if not xla_bridge._backends:  # JAX heeds its settings only as it starts, or after `clear_backends`
        with suppress(AttributeError):
            _note_requests()
    return _start(platform) if platform == NAME or stands_in_for(platform) else original(platform)


def _start(platform: str = NAME) -> Any:
    check_support()
    from hlow.llvm.binding import preloading
    from hlow.system.compiling import compiling

    with compiling():  # a full collection of JAX's objects would take as long as all of this
        with preloading():
            from hlow.jax.internals import backends

        return backends.client_for(backends.device_behind(platform))


def _start_on_request(original: Any, platform: str) -> Any:
    if platform == NAME or f"{__name__}.backends" in sys.modules:
        check_support()
        from hlow.jax.internals import backends

        backends.start_if_missing(platform)
    return original(platform)
