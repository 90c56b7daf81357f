"""The part of every cache key that says which hlow made an entry."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from hlow.system import installation


def key_of(*parts: object) -> str:
    """A digest of this hlow and of the parts, whose reprs must say all there is to them."""
    return hashlib.sha256(ascii((compiler_digest(), *parts)).encode()).hexdigest()


@functools.cache
def compiler_digest() -> str | None:
    """Changes with any of hlow's files. None if they may not be the code that is running."""
    import llvmlite

    sources = sorted(_sources(installation.FOLDER))
    if not sources or max(changed for _, _, changed in sources) >= installation.IMPORTED_AT:
        return None
    versions = sys.version, llvmlite.__version__, np.__version__, ml_dtypes.__version__  # NumPy folds constants
    return hashlib.sha256(ascii((sources, versions)).encode()).hexdigest()


def _sources(folder: str) -> Iterator[tuple[str, int, int]]:
    """The time is the inode's, which no installer can set back."""
    for each in os.scandir(folder) if os.path.isdir(folder) else ():
        if each.name.endswith(".py") and each.is_file():
            yield each.path, each.stat().st_size, each.stat().st_ctime_ns
        elif each.name != "__pycache__" and each.is_dir():
            yield from _sources(each.path)
