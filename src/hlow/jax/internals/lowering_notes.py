"""What hlow keeps of a program's origin as JAX lowers it: the user's lines, and more if a tool is watching."""

from __future__ import annotations

import os
import re
from contextvars import ContextVar
from types import CodeType
from typing import Any

import jax
from jax._src.interpreters import mlir

from hlow.jax.internals import wrap
from hlow.jax.watching import COMPILED_BY_AUTHORS, LOWERINGS, WATCHERS, Lowering

_INSTALLED = re.compile(r"/(site|dist)-packages/")
_JAX = os.path.dirname(jax.__file__) + os.sep
_is_for_hlow = ContextVar("is_for_hlow", default=False)


def lower_with_notes(lower: Any, name: str, jaxpr: Any, *, jax_parameters: Any, **settings: Any) -> Any:
    """`jax_parameters` are the lowering parameters without hlow's rules."""
    wrap(mlir, "_code_to_filename", _users_file)
    token = _is_for_hlow.set(True)
    try:
        result = lower(name, jaxpr, **settings)
    finally:
        _is_for_hlow.reset(token)
    if not is_jaxs_own(jaxpr):
        COMPILED_BY_AUTHORS.add(result.module)
    if WATCHERS:
        for_xla = None
        if any(watcher.needs_xla for watcher in WATCHERS):
            try:
                for_xla = lower(name, jaxpr, **settings | {"lowering_parameters": jax_parameters})
            except Exception as error:  # a library's rule may raise anything
                for_xla = error
        info = _debug_info(jaxpr)
        is_users = info.func_filename and not _INSTALLED.search(info.func_filename)
        defined_at = f"{info.func_filename}:{info.func_lineno}" if is_users else ""
        LOWERINGS[result.module.context] = Lowering(defined_at, settings.get("arg_names") or (), for_xla)
    return result


def is_jaxs_own(jaxpr: Any) -> bool:
    """Whether it is one of JAX's ops or functions, which a user calls eagerly."""
    return bool((_debug_info(jaxpr).func_filename or "").startswith(_JAX))


def _debug_info(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr).debug_info


def _users_file(original: Any, code: CodeType) -> Any:
    """Leave libraries' frames out of an op's location. It holds only ten, and one such as Flax easily fills them."""
    return None if _is_for_hlow.get() and _INSTALLED.search(code.co_filename) else original(code)
