"""The compilation cache's entries for JAX's programs, keyed on the module as JAX hands it over: a hit parses nothing.

The same entry is the machine code in a serialised executable.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jaxlib.version

from hlow.backends.cpu.backend import Image
from hlow.ir import Module
from hlow.ir.cached import cached
from hlow.jax.modules import SOURCE_NAME, Lowered
from hlow.options import Options
from hlow.runtime.cache import images, interfaces, keys, requests
from hlow.runtime.cache.encoding import UnencodableError
from hlow.system import fingerprint, store

_CALLBACKS = "<callbacks>"  # in place of their target, whose number depends on what else the process has compiled


class Hit(NamedTuple):
    interface: Module
    image: Image
    envelope: bytes  # empty if it was made for other devices, which the same machine code serves


class CacheSlot:
    """The place in the cache of one program for the CPU."""

    def __init__(self, lowered: Lowered, options: Options, device_ids: Sequence[int], spans_ranks: bool) -> None:
        self._lowered, self._options, self._spans_ranks = lowered, options, spans_ranks
        self._device_ids = list(device_ids)

    def lookup(self, saved_code: bytes = b"") -> Hit | None:
        """`saved_code` is used only if this very hlow made it, for this program, this processor and these options."""
        found = store.unpacked(self._key, saved_code) if saved_code and not self._options.dump else None
        if not found and keys.is_wanted(self._options):
            found = store.read(self._key)
        if not found:
            return None
        lowered, header = self._lowered, found.header
        rename = _replacing(_CALLBACKS, lowered.callback_target)
        calls = requests.from_json(header["requests"], lowered.source(), rename) if any(header["requests"]) else []
        made_for, envelope = header["envelope"]
        envelope = bytes.fromhex(envelope) if made_for == self._device_ids else b""
        return Hit(interfaces.from_json(header["interface"]), images.from_entry(found, calls), envelope)

    @property
    def can_keep(self) -> bool:
        """Not if Python had a say in partitioning it: that may answer otherwise next time, or want to be told."""
        return keys.is_wanted(self._options) and not self._lowered.is_partitioned_by_python

    def keep(self, image: Image, envelope: bytes) -> None:
        if images.fits(image) and (entry := _as_entry(self._lowered, image, [self._device_ids, envelope.hex()])):
            store.write(self._key, entry)

    def packed(self, image: Image) -> bytes:
        """For `saved_code`. It is empty if the code cannot be kept."""
        entry = fingerprint.compiler_digest() and _as_entry(self._lowered, image, [[], ""])
        return b"".join(store.packed(self._key, entry)) if entry else b""

    @cached
    def _key(self) -> str:
        """Shardings and donations are in the module. jaxlib propagates the shardings."""
        release = jaxlib.version.__version__, getattr(jaxlib.version, "_git_hash", None)
        return images.key_for((self._lowered.digest(), release, self._spans_ranks), self._options)


def _as_entry(lowered: Lowered, image: Image, envelope: Any) -> store.CacheEntry | None:
    rename = _replacing(lowered.callback_target, _CALLBACKS)
    try:
        calls = requests.as_json(image.program.requests, SOURCE_NAME, rename)
    except UnencodableError:
        return None
    return images.as_entry(image, requests=calls, interface=interfaces.as_json(lowered.interface), envelope=envelope)


def _replacing(old: str, new: str) -> Callable[[str], str]:
    return lambda target: {old: new, f"buffer_{old}": f"buffer_{new}"}.get(target, target)
