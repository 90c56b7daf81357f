"""The kernel cache: machine code by the symbol of a function, in this process and in the compilation cache's folder.

LLVM has a fixed cost for each module, so functions are compiled in batches, and each batch's object file is kept whole.
A *scope* says all that its functions' code depends on but their symbols.
"""

from __future__ import annotations

from dataclasses import field
from typing import NamedTuple

from hlow.ir.records import dataclass
from hlow.system import fingerprint, store

MOST_BYTES = 1 << 23  # in a process
_FUNCTION_BYTES = 700  # that Python takes to know of one


class Member(NamedTuple):
    declaration: str
    called: list[str]  # the symbols that it needs from other bundles, or from its own


@dataclass(frozen=True, eq=False)
class Bundle:
    object_file: bytes
    members: dict[str, Member]


@dataclass
class _Generation:
    bundles: dict[tuple[str, str], Bundle] = field(default_factory=dict)
    nbytes: int = 0


# Roughly LRU: a bundle that is used goes into the young one, and when that is full the old one is dropped. There is no
# lock for a fork or Ctrl-C to leave held; threads that race can only lose an entry, or miscount one.
_young, _old = _Generation(), _Generation()


def find(scope: str, symbol: str) -> Bundle | None:
    if bundle := _young.bundles.get((scope, symbol)):
        return bundle
    if bundle := _old.bundles.get((scope, symbol)) or _read(scope, symbol):
        _remember(scope, bundle)
    return bundle


def keep(scope: str, bundle: Bundle) -> None:
    _remember(scope, bundle)
    if store.is_on():
        names = [_key(scope, symbol) for symbol in bundle.members]
        store.write_shared(names, _key(scope), store.CacheEntry(bundle.members, [bundle.object_file]))


def forget() -> None:
    """Drop what this process holds, so as to time a compile a second time."""
    global _young, _old
    _young, _old = _Generation(), _Generation()


def _remember(scope: str, bundle: Bundle) -> None:
    global _young, _old
    nbytes = len(bundle.object_file) + _FUNCTION_BYTES * len(bundle.members)
    if nbytes > MOST_BYTES // 2:
        return
    if _young.nbytes + nbytes > MOST_BYTES // 2:
        _young, _old = _Generation(), _young
    _young.nbytes += nbytes
    _young.bundles.update({(scope, symbol): bundle for symbol in bundle.members})


def _read(scope: str, symbol: str) -> Bundle | None:
    found = store.read(_key(scope, symbol), seal=_key(scope)) if store.is_on() else None
    if found is None or symbol not in found.header:
        return None
    return Bundle(bytes(found.parts[0]), {name: Member(*member) for name, member in found.header.items()})


def _key(scope: str, symbol: str = "") -> str:
    return fingerprint.key_of("kernel", scope, symbol)
