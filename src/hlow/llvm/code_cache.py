"""What LLVM makes of a text, kept in the compilation cache. It serves code whose whole program is not kept there."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence

from hlow.llvm.target import Target
from hlow.system import fingerprint, store


def cached_code(make: Callable[[], Sequence[bytes]], text: str, target: Target, form: object) -> Sequence[bytes]:
    """`form` says all else that `make` depends on, such as the kind of file and how hard it is optimised."""
    if not store.is_on():
        return make()
    key = fingerprint.key_of("code", hashlib.sha256(text.encode()).hexdigest(), target.key, form)
    if found := store.read(key):
        return list(map(bytes, found.parts))
    files = make()
    store.write(key, store.CacheEntry(None, files))
    return files
