"""Structural hashing: a digest of a computation that is the same in every process. In XLA: HloModule's fingerprint."""

from __future__ import annotations

import hashlib
import math

import numpy as np

from hlow.ir.graph import Computation
from hlow.ir.ops import Op


def digest_of(entry: Computation, room: float = math.inf) -> str | None:
    """The same for computations that differ only in names. None if its constants take over `room` bytes."""
    digest, computations = hashlib.sha256(), entry.call_graph()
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
