"""Structural hashing: a digest of a computation that is the same in every process. In XLA: HloModule's fingerprint."""

from __future__ import annotations

import functools
import hashlib
import math

import numpy as np

from hlow.ir.graph import Computation
from hlow.ir.ops import Op
from hlow.ir.shapes import Dims, Shape


def digest_of(entry: Computation, room: float = math.inf) -> str | None:
    """The same for computations that differ only in names. None if its constants take over `room` bytes."""
    digest, computations = hashlib.sha256(), entry.call_graph()
    constant = Op.CONSTANT
    numbers = {id(computation): i for i, computation in enumerate(computations)}
    for computation in computations:
        indices = {node: i for i, node in enumerate(computation.nodes)}
        rows: list[object] = []
        for node in computation.nodes:
            op, attrs, shape = node.op, node.attrs, node.type
            if op is constant:
                if (room := room - attrs["value"].nbytes) < 0:
                    return None
                digest.update(hashlib.sha256(bytes_of(attrs["value"])).digest())
                attrs = {}
            elif op.callee_attrs:
                attrs = {**attrs, **dict.fromkeys(op.callee_attrs), "": [numbers[id(x)] for x in node.callees]}
            is_plain = type(shape) is Shape and shape.layout is None and not shape.dynamic
            spelling = _spelling(shape.dtype.text, shape.dims) if is_plain else shape  # type: ignore[union-attr]
            rows.append(f"{op.text} {spelling} {attrs or ''} {[indices[x] for x in node.operands]}")
        rows.append(f"{len(computation.parameters)} {indices[computation.root]}")
        digest.update(ascii(rows).encode())
    return digest.hexdigest()


@functools.lru_cache(1024)
def _spelling(dtype: str, dims: Dims) -> str:
    return f"{dtype}{dims}"


def bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8).data
