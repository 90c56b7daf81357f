"""The compilation cache's entries for JAX's programs, keyed on the module as JAX hands it over: a hit parses nothing.

The same entry is the machine code in a serialised executable.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jaxlib.version

from hlow.backends.cpu.backend import Image
from hlow.ir import Module
from hlow.jax.modules import SOURCE_NAME, Lowered
from hlow.options import Options
from hlow.runtime.cache import images, interfaces, keys, requests
from hlow.runtime.cache.encoding import UnencodableError
from hlow.system import fingerprint, store

_CALLBACKS = "<callbacks>"  # in place of their target, whose number depends on what else the process has compiled


class CacheSlot:
    """The place in the cache of one program for the CPU."""

    def __init__(self, options: Options, spans_ranks: bool, saved_code: bytes = b"") -> None:
        """`saved_code` is used only if this very hlow made it, for this program, this processor and these options."""
        self._options, self._spans_ranks = options, spans_ranks
        self._saved_code = b"" if options.dump else saved_code
        self._key = ""
        self.image: Image | None = None  # after a hit
        self._envelope: Any = None

    def recall(self, lowered: Lowered) -> Module | None:
        """The program's interface, on a hit."""
        is_wanted = keys.is_wanted(self._options)
        if not (is_wanted or self._saved_code):
            return None
        key, saved_code, self._saved_code = self._key_for(lowered), self._saved_code, b""
        self._key = key if is_wanted else ""
        found = (saved_code and store.unpacked(key, saved_code)) or (is_wanted and store.read(key))
        if not found:
            return None
        rename = _replacing(_CALLBACKS, lowered.callback_target)
        self.image = images.from_entry(found, requests.from_json(found.header["requests"], lowered.source(), rename))
        self._envelope = found.header["envelope"]
        return interfaces.from_json(found.header["interface"])

    def envelope_for(self, device_ids: Sequence[int]) -> bytes:
        """After a hit; but empty if it was made for other devices, which the same machine code serves."""
        made_for, envelope = self._envelope or ([], "")
        return bytes.fromhex(envelope) if made_for == list(device_ids) else b""

    def can_keep(self, lowered: Lowered) -> bool:
        """Not if Python had a say in partitioning it: that may answer otherwise next time, or want to be told."""
        return bool(self._key) and not lowered.is_partitioned_by_python

    def keep(self, lowered: Lowered, image: Image, device_ids: Sequence[int], envelope: bytes) -> None:
        if images.fits(image) and (entry := _as_entry(lowered, image, [list(device_ids), envelope.hex()])):
            store.write(self._key, entry)

    def packed(self, lowered: Lowered, image: Image) -> bytes:
        """For `saved_code`. It is empty if the code cannot be kept."""
        entry = fingerprint.compiler_digest() and _as_entry(lowered, image)
        return b"".join(store.packed(self._key_for(lowered), entry)) if entry else b""

    def _key_for(self, lowered: Lowered) -> str:
        """Shardings and donations are in the module. jaxlib propagates the shardings."""
        release = jaxlib.version.__version__, getattr(jaxlib.version, "_git_hash", None)
        return images.key_for((lowered.digest(), release, self._spans_ranks), self._options)


def _as_entry(lowered: Lowered, image: Image, envelope: Any = None) -> store.CacheEntry | None:
    rename = _replacing(lowered.callback_target, _CALLBACKS)
    try:
        calls = requests.as_json(image.program.requests, SOURCE_NAME, rename)
    except UnencodableError:
        return None
    return images.as_entry(image, requests=calls, interface=interfaces.as_json(lowered.interface), envelope=envelope)


def _replacing(old: str, new: str) -> Callable[[str], str]:
    return lambda target: {old: new, f"buffer_{old}": f"buffer_{new}"}.get(target, target)
