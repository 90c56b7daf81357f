"""JAX's GPU kernel for random bits."""

from __future__ import annotations

from hlow.decompositions.custom_calls.call import Call, Results, handles
from hlow.decompositions.random import threefry_2x32
from hlow.errors import ShapeError
from hlow.ir import Node
from hlow.ir.dtypes import U32


@handles("(cu|hip)_threefry2x32_ffi")
def _threefry(call: Call, key0: Node, key1: Node, count0: Node, count1: Node) -> Results:
    if key0.dtype is not U32:
        raise ShapeError(f"expected u32 elements, not {key0.shape}")
    return threefry_2x32([key0, key1], [count0, count1])
