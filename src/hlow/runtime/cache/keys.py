"""Cache keys. Each is a digest of everything that its entry depends on."""

from __future__ import annotations

import hashlib

import numpy as np

from hlow.ir import Computation, Op
from hlow.options import Options
from hlow.system import fingerprint, store


def is_wanted(options: Options) -> bool:
    """A dump needs the passes to run."""
    return options.cache and not options.dump and fingerprint.compiler_digest() is not None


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
