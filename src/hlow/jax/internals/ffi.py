"""The handlers and types that libraries register with `jax.ffi` for the CPU. In XLA: xla/ffi/ffi_registry.cc.

They wait in jaxlib's Python until XLA's CPU client starts, if it ever does. That client never gives back a type or an
`instantiate` stage, so they are noted on their way to it. Like the entry point, `watch` runs in every JAX process.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from jaxlib import xla_client

from hlow.jax.internals import wrap

xla: Any = xla_client
_HOST = "Host"
_targets: list[tuple[Any, ...]] = []
_types: list[tuple[Any, ...]] = []
_lock = threading.Lock()


def watch() -> None:
    wrap(xla_client, "register_custom_call_handler", _noting_targets)
    wrap(xla_client, "register_custom_type_handler", _noting_types)


def find_handler(name: str, is_typed: bool) -> Any:
    """The latest target of this name: a capsule, or a dictionary of them by stage. None if there is none."""
    from hlow.runtime.custom_calls.registry import STAGES

    with xla._custom_callback_lock:  # it is held while they move from one list to the other
        targets = [*_targets, *xla._custom_callback.get(_HOST, ())]
        types = [*_types, *xla._custom_type_id.get(_HOST, ())]
    for known, target, api_version, *_ in reversed(targets):
        if os.fsdecode(known) == name and bool(api_version) == is_typed:
            _register_types([registration for _, registration in types])
            return {stage: target[stage] for stage in STAGES if stage in target} if isinstance(target, dict) else target
    return None


def _register_types(registrations: list[Any]) -> None:
    from hlow.runtime.custom_calls.ffi_api import register_type
    from hlow.system.capsules import pointer_in

    for each in registrations:
        capsules = each if isinstance(each, dict) else {"type_id": each}
        with _lock:
            register_type(*(pointer_in(capsules[key]) for key in ("type_id", "type_info") if key in capsules))


def _noting_targets(original: Callable[..., None], platform: str, handler: Callable[..., None]) -> None:
    def register(name: Any, target: Any, platform: str, *rest: Any) -> None:
        handler(name, target, platform, *rest)
        _targets.append((name, target, *rest))

    if platform == "cpu":
        # jaxlib does this next, which is too late for a handler with state: the client would refuse to start.
        with suppress(AttributeError):
            xla.register_custom_type_handler(platform, xla._xla.register_custom_type)
    original(platform, register if platform == "cpu" else handler)


def _noting_types(original: Callable[..., None], platform: str, handler: Callable[..., None]) -> None:
    def register(*registration: Any) -> None:
        handler(*registration)
        _types.append(registration)

    original(platform, register if platform == "cpu" else handler)
