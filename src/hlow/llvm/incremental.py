"""Incremental compilation: a unit whose functions are compiled as they are written, unless the kernel cache has them.

Every function is content-addressed: its symbol says all that its code depends on, the symbols that it calls included.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable

from hlow.llvm import kernel_cache
from hlow.llvm.builder import Unit
from hlow.llvm.compile_queue import CompileQueue
from hlow.llvm.kernel_cache import Bundle, Member
from hlow.llvm.splitting import declaration, survey
from hlow.llvm.target import Target


class IncrementalUnit(Unit):
    """Write its functions while `queue` is running. `settings` is whatever all their texts depend on."""

    def __init__(self, target: Target, settings: object) -> None:
        super().__init__(target)
        self.queue = CompileQueue(target, self.head, self.globals, optimise=True, is_weak=True)
        self._scope = _digest([target.key, ascii(settings)])
        self._placed: dict[str, Bundle | None] = {}  # each one's code, if that was in the cache
        self._missed: set[str] = set()
        self._numbers = 0

    def reserve(self, stem: str) -> str:
        self._numbers += 1
        return f"{stem}{self._numbers}"

    def name_for(self, stem: str, key: Callable[[], object]) -> str:
        return f"{stem}.{_digest([ascii(key())])}"

    def named_by_text(self, name: str) -> str:
        function = survey(f"@{name}", self.globals, self._placed)
        before, _, after = self.globals.pop(function.symbol).partition(function.symbol)
        stem = name.partition(".")[0].rstrip("0123456789")
        new = f"{stem}.{_digest([before, after, *(self.globals[symbol] for symbol in sorted(function.copied))])}"
        self.globals[f"@{new}"] = f"{before}@{new}{after}"
        return new

    def has_code(self, symbol: str) -> bool:
        return self.has_text(symbol) or self._recall(symbol)

    def place(self, symbol: str) -> None:
        if not self._recall(symbol):
            self.queue.add(survey(symbol, self.globals, self._placed))
            self._placed[symbol] = None
            self.queue.start_full_batches()

    def text(self) -> str:
        """There is none, since what the cache had was never written."""
        return ""

    def object_files(self) -> list[bytes]:
        """Wait for the code of all that has been placed."""
        bundles = list(dict.fromkeys(filter(None, self._placed.values())))
        for batch in self.queue.finish():
            members = {
                x.symbol: Member(declaration(self.globals[x.symbol], is_weak=True), sorted(x.called))
                for x in batch.functions
            }
            bundles.append(Bundle(batch.object_file, members))
            kernel_cache.keep(self._scope, bundles[-1])
        return [bundle.object_file for bundle in bundles]

    def _recall(self, symbol: str) -> bool:
        """Whether a function is placed, or can be from the cache. That must also have all that it calls."""
        if symbol in self._placed:
            return True
        bundle = None if symbol in self._missed else kernel_cache.find(self._scope, symbol)
        if bundle is None or not all(map(self._recall, bundle.members[symbol].called)):
            self._missed.add(symbol)
            return False
        self._placed[symbol] = bundle
        self.globals.setdefault(symbol, bundle.members[symbol].declaration)
        return True


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:32]
