"""Cache keys. Each is a digest of everything that its entry depends on."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from hlow.ir import Computation, Op
from hlow.options import Options
from hlow.runtime.cache import store
from hlow.system import installation


def is_wanted(options: Options) -> bool:
    """A dump needs the passes to run."""
    return options.cache and not options.dump and compiler_digest() is not None


def key_of(*parts: object) -> str:
    return hashlib.sha256(ascii((compiler_digest(), *parts)).encode()).hexdigest()


def text_digest(text: str | bytes) -> str:
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    return f"{type(text).__name__} {hashlib.sha256(data).hexdigest()}"


def program_digest(entry: Computation, room: float | None = None) -> str | None:
    """The same for programs that differ only in names. None if its constants exceed `room`: by default, an entry's."""
    digest, computations = hashlib.sha256(), entry.call_graph()
    room = store.largest_entry() if room is None else room
    numbers = {id(computation): i for i, computation in enumerate(computations)}
    for computation in computations:
        indices = {node: i for i, node in enumerate(computation.nodes)}
        rows: list[object] = []
        for node in computation.nodes:
            attrs = node.attrs
            if node.op is Op.CONSTANT:
                if (room := room - attrs["value"].nbytes) < 0:
                    return None
                digest.update(hashlib.sha256(bytes_of(attrs["value"])).digest())
                attrs = {}
            elif node.op.callee_attrs:
                attrs = {**attrs, **dict.fromkeys(node.op.callee_attrs), "": [numbers[id(x)] for x in node.callees]}
            rows.append((node.op.text, node.type, attrs, [indices[x] for x in node.operands]))
        digest.update(ascii((rows, len(computation.parameters), indices[computation.root])).encode())
    return digest.hexdigest()


def bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8).data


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
