"""What LLVM makes of a text, kept in the compilation cache. It serves code whose whole program is not kept there."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence

from hlow.llvm.target import Target
from hlow.system import fingerprint, store


def cached_code(make: Callable[[], Sequence[bytes]], text: str, target: Target, form: object) -> Sequence[bytes]:
    """`form` says all else that `make` depends on, such as the kind of file and how hard it is optimised."""
    key = key_for(text, target, form)
    return lookup(key) or saved(key, make())


def key_for(text: str, target: Target, form: object) -> str:
    """Empty if the cache is off."""
    if not store.is_on():
        return ""
    return fingerprint.key_of("code", hashlib.sha256(text.encode()).hexdigest(), target.key, form)


def lookup(key: str) -> Sequence[bytes]:
    found = key and store.read(key)
    return list(map(bytes, found.parts)) if found else ()


def saved(key: str, files: Sequence[bytes]) -> Sequence[bytes]:
    if key:
        store.write(key, store.CacheEntry(None, files))
    return files
