"""The compilation cache's folder: each entry is a JSON header and some byte strings, under a checksum.

An entry is written under another name and then renamed, so that no reader sees part of one, and no lock is needed.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
import secrets
import stat
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from hlow.errors import ArgumentError
from hlow.options import cache_in_environment
from hlow.system import fingerprint

_DEFAULT_MEGABYTES = 1024
_OURS = re.compile(r"[0-9a-f]{64}\.hlow(\.[0-9a-f]+)?")  # an entry, or one being written
_CHECKSUM = hashlib.sha256().digest_size
_BLOCK = 4096  # the least that a file takes on disk
_ABANDONED_AFTER = 3600  # seconds
_RECENT = 60  # seconds: an entry that was used since then is not marked as used again
_EVICTIONS_PER_FILL = 64

_is_chosen: ContextVar[bool | None] = ContextVar("is_chosen", default=None)

Bytes = bytes | memoryview


class CacheEntry(NamedTuple):
    header: Any
    parts: Sequence[Bytes]


def is_on() -> bool:
    """Whether to use the cache: as the program that is being loaded says, or else the environment."""
    is_chosen = _is_chosen.get()
    return (cache_in_environment() if is_chosen is None else is_chosen) and fingerprint.compiler_digest() is not None


@contextmanager
def switched(is_on: bool) -> Iterator[None]:
    token = _is_chosen.set(is_on)
    try:
        yield
    finally:
        _is_chosen.reset(token)


def folder() -> Path:
    return Path(_folder())


def _folder() -> str:
    """No shell expands a `~` that is set in Python, a Dockerfile or a `.env` file."""
    return os.path.expanduser(os.environ.get("HLOW_CACHE_DIR") or _users_folder())


@functools.cache
def _users_folder() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("hlow")


def limit() -> int:
    """The bytes that the entries may take."""
    text = os.environ.get("HLOW_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise ArgumentError(f"HLOW_CACHE_MB must be a whole number, not {text!r}")
    return int(text) << 20


def largest_entry() -> int:
    return limit() // 8


def read(key: str, *, seal: str = "") -> CacheEntry | None:
    """An entry, on a cache hit. One that is damaged, or that someone else could have written, is a cache miss.

    `seal` is as for `write_shared`.
    """
    path = _path_of(key)
    try:
        with open(path, "rb", buffering=0, opener=_open_entry) as file:
            status = os.fstat(file.fileno())
            if not (stat.S_ISREG(status.st_mode) and _is_private(status) and status.st_size <= largest_entry()):
                return None
            data = file.read()
    except OSError:
        return None
    if (entry := unpacked(seal or key, data)) and time.time() - status.st_mtime > _RECENT:
        with suppress(OSError):
            os.utime(path)  # so that it is evicted last
    return entry


def packed(key: str, entry: CacheEntry) -> list[Bytes]:
    """The pieces of an entry's file."""
    pieces = [json.dumps([entry.header, list(map(len, entry.parts))]).encode() + b"\n", *entry.parts]
    return [_checksum(key, pieces), *pieces]


def unpacked(key: str, data: bytes) -> CacheEntry | None:
    """None if it is damaged, or was packed under another key."""
    if data[:_CHECKSUM] != _checksum(key, [memoryview(data)[_CHECKSUM:]]):
        return None
    start = data.index(b"\n", _CHECKSUM) + 1
    header, sizes = json.loads(data[_CHECKSUM:start])
    return CacheEntry(header, [memoryview(data)[a:b] for a, b in pairwise(accumulate(sizes, initial=start))])


def write(key: str, entry: CacheEntry) -> None:
    """Keep an entry if that can be done, and warn if not."""
    write_shared([key], key, entry)


def write_shared(keys: Sequence[str], seal: str, entry: CacheEntry) -> None:
    """Keep one file under several keys, as hard links. The checksum covers `seal` in place of a key."""
    pieces = packed(seal, entry)
    nbytes, home = sum(map(len, pieces)), folder()
    if max(nbytes, _BLOCK) > largest_entry():
        return
    first, *others = map(_path_of, keys)
    try:
        home.mkdir(0o700, parents=True, exist_ok=True)
        _write_file(first, pieces)
        for path in others:
            try:
                os.link(first, path, follow_symlinks=False)
            except OSError:  # an entry is there, which may be damaged; or the file system has no links
                _write_file(path, pieces)
        # Eviction looks at every file, so it is done only so often, by lot, which needs no count shared by processes.
        if secrets.randbelow(limit()) < max(nbytes, _BLOCK * len(keys)) * _EVICTIONS_PER_FILL:
            _evict()
    except OSError as error:
        _warn_once(f"hlow cannot write to its cache in {home}: {error.strerror}")


def _write_file(path: str, pieces: Sequence[Bytes]) -> None:
    draft = f"{path}.{secrets.token_hex(8)}"
    try:
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.writelines(pieces)
        with suppress(FileNotFoundError):  # another process has just cleared the cache
            os.replace(draft, path)
    except OSError:
        with suppress(OSError):
            os.unlink(draft)
        raise


def bytes_in(status: os.stat_result) -> int:
    """An entry's share of its file."""
    return status.st_size // max(status.st_nlink, 1)


def files() -> dict[Path, os.stat_result]:
    """The cache's own files, and no others that the folder may hold."""
    return {folder() / name: status for name, status in _listing()}


def clear() -> int:
    """Remove every entry, and say how many there were."""
    found = files()
    for path in found:
        path.unlink(missing_ok=True)
    return len(found)


def _evict() -> None:
    """LRU eviction: keep the entries last used, leaving room for those that will come before the next time."""
    room, now, home = limit() * 3 // 4, time.time(), folder()
    for age, nbytes, name in sorted((now - status.st_mtime, bytes_in(status), name) for name, status in _listing()):
        room -= max(nbytes, _BLOCK)
        is_entry = name.endswith(".hlow")
        evicted = is_entry and room < 0
        abandoned = not is_entry and age > _ABANDONED_AFTER
        if evicted or abandoned:
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(home, name))


def _listing() -> Iterator[tuple[str, os.stat_result]]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError), os.scandir(folder()) as entries:
        for entry in entries:
            if _OURS.fullmatch(entry.name):
                with suppress(FileNotFoundError):
                    yield entry.name, entry.stat()


def _path_of(key: str) -> str:
    """Not a `Path`, which would add each name to Python's table of interned strings."""
    return os.path.join(_folder(), f"{key}.hlow")


def _open_entry(path: str, flags: int) -> int:
    """To open a pipe would never end; and a link may be another user's, though what it points to is ours."""
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


@functools.cache
def _warn_once(message: str) -> None:
    """Python's own record of what it has shown is lost whenever any library changes the warnings' filters."""
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _checksum(key: str, pieces: Sequence[Bytes]) -> bytes:
    digest = hashlib.sha256(key.encode())
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def _is_private(status: os.stat_result) -> bool:
    """An entry is code that this process will run."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022
