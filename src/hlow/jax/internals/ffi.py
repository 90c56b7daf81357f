"""The handlers and types that libraries register with `jax.ffi` for the CPU. In XLA: xla/ffi/ffi_registry.cc.

They wait in jaxlib's Python until XLA's CPU client starts, if it ever does. XLA never gives back a type or an
`instantiate` stage, so once hlow is asked for they are noted on their way to it.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from jaxlib import xla_client

from hlow.jax.internals import early_targets, early_types, wrap
from hlow.runtime.custom_calls.registry import FALLBACKS, STAGES
from hlow.system.capsules import pointer_in

xla: Any = xla_client
_HOST = "Host"
_targets: list[tuple[Any, ...]] = []
_types: list[tuple[Any, ...]] = []
_lock = threading.Lock()


def install() -> None:
    with xla._custom_callback_lock:
        if _HOST in xla._custom_callback_handler:  # XLA has started
            given_back = xla.custom_call_targets(_HOST).items()
            _targets.extend((name, target, _HOST, isinstance(target, dict)) for name, target in given_back)
        _targets.extend(_as_handed_over(early_targets))
        for handlers, notes in (xla._custom_callback_handler, _targets), (xla._custom_type_id_handler, _types):
            if _HOST in handlers:
                handlers[_HOST] = functools.partial(_noting, notes, handlers[_HOST])
    wrap(xla_client, "register_custom_call_handler", _start_xla_registry)
    FALLBACKS.append(_find_handler)


def _find_handler(name: str, is_typed: bool) -> Any:
    """The latest target of this name: a capsule, or a dictionary of them by stage. None if there is none."""
    if name.endswith("_python_cpu_callback"):  # jaxlib's own, which only XLA's executables can serve
        return None
    with xla._custom_callback_lock:  # it is held while they move from one list to the other
        targets = [*_targets, *_as_handed_over(xla._custom_callback.get(_HOST, ()))]
        types = [*early_types, *_types, *xla._custom_type_id.get(_HOST, ())]
    for known, target, _, api_version, *_ in reversed(targets):
        if os.fsdecode(known) == name and bool(api_version) == is_typed:
            _register_types([registration for _, registration in types])
            return {stage: target[stage] for stage in STAGES if stage in target} if isinstance(target, dict) else target
    return None


def _as_handed_over(waiting: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    return [(name, target, _HOST, *rest) for name, target, *rest in waiting]


def _register_types(registrations: list[Any]) -> None:
    from hlow.runtime.custom_calls.ffi_api import register_type  # it needs LLVM

    for each in registrations:
        capsules = each if isinstance(each, dict) else {"type_id": each}
        with _lock:
            register_type(*(pointer_in(capsules[key]) for key in ("type_id", "type_info") if key in capsules))


def _start_xla_registry(original: Callable[..., None], platform: str, handler: Callable[..., None]) -> None:
    if platform == "cpu":
        # jaxlib hands over the types next. That is too late for a handler with state that has waited, as all do
        # while hlow stands in for XLA.
        xla.register_custom_type_handler(platform, functools.partial(_noting, _types, xla._xla.register_custom_type))
        handler = functools.partial(_noting, _targets, handler)
    original(platform, handler)


def _noting(notes: list[tuple[Any, ...]], register: Callable[..., None], *registration: Any) -> None:
    register(*registration)
    notes.append(registration)
