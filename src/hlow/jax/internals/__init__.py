"""Every use of JAX's private interface. This file is the plug-in's entry point.

Each JAX process runs it, whatever its release, so it relies on next to nothing until hlow is asked for.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hlow.errors import UnsupportedError
from hlow.system import installation

NAME = "hlow"
OLDEST, NEWEST = (0, 10), (0, 12)


def initialize() -> None:
    """What JAX calls as it starts. Unless hlow is asked for, all that this does is to note its name."""
    from jax import config
    from jax._src import xla_bridge

    # A release that lacks any of these is one that hlow refuses, by whichever of them it has.
    with suppress(AttributeError):
        # The first call for a back end is already under way, and this is the next function that it looks up.
        wrap(xla_bridge, "canonicalize_platform", _start_on_request)
    with suppress(AttributeError, TypeError):
        settings: Any = config
        if NAME in (settings.jax_platforms or "").split(",") or settings.read("jax_platform_name") == NAME:
            xla_bridge.register_backend_factory(NAME, _start_default, priority=-1, fail_quietly=False)
        xla_bridge._nonexperimental_plugins.add(NAME)  # so that lowering rules can be registered for it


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


def _start_default() -> Any:
    check_support()
    from hlow.jax.internals import backends

    return backends.start()


def _start_on_request(original: Any, platform: str) -> Any:
    if platform == NAME or f"{__name__}.backends" in sys.modules:
        check_support()
        from hlow.jax.internals import backends

        backends.start_if_missing(platform)
    return original(platform)
