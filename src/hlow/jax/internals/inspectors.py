"""The callbacks of `inspect_array_sharding`. jaxlib hides each behind a pointer, so it is noted as that is made."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from jaxlib import xla_client

from hlow.jax.internals import wrap

INSPECTORS: weakref.WeakValueDictionary[bytes, Callable[[Any], None]] = weakref.WeakValueDictionary()


def install() -> None:
    wrap(xla_client, "encode_inspect_sharding_callback", _encode)


def _encode(original: Any, inspector: Callable[[Any], None]) -> bytes:
    key: bytes = original(inspector)
    INSPECTORS[key] = inspector
    return key
