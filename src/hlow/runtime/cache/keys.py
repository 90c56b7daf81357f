"""Cache keys. Each is a digest of everything that its entry depends on."""

from __future__ import annotations

import hashlib

from hlow.ir import Computation
from hlow.ir.digests import digest_of
from hlow.options import Options
from hlow.system import fingerprint, store


def is_wanted(options: Options) -> bool:
    """A dump needs the passes to run."""
    return options.cache and not options.dump and fingerprint.compiler_digest() is not None


def text_digest(text: str | bytes) -> str:
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    return f"{type(text).__name__} {hashlib.sha256(data).hexdigest()}"


def program_digest(entry: Computation) -> str | None:
    """None if its constants are too large to keep."""
    return digest_of(entry, store.largest_entry())
