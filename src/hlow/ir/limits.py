"""The largest programs that hlow takes. Each limit is far above real programs, and is checked before any work."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.errors import Span, UnsupportedError
from hlow.ir.dtypes import DType
from hlow.ir.shapes import Dims, Shape, TupleShape

MAX_NESTING = 64  # of calls, regions, tuples and attributes
MAX_RANK = 32
MAX_ELEMENTS = 1 << 48  # of one array, counting an empty axis as 1
MAX_TUPLE_PARTS = 250_000  # arrays and inner tuples, at any depth
MAX_INSTRUCTIONS = 5_000_000  # once every call is inlined
MAX_BYTES = 1 << 50  # of one run: its arguments, results, constants and scratch


def checked_shape(
    dtype: DType, dims: Sequence[int], span: Span | None = None, dynamic: Dims = (), layout: Dims | None = None
) -> Shape:
    """A shape from a user's sizes. The rank is checked first, since the product of very many takes long to find."""
    check_rank(len(dims), span)
    return check_size(Shape(dtype, dims, layout, dynamic), span)


def check_rank(rank: int, span: Span | None = None) -> None:
    if rank > MAX_RANK:
        raise UnsupportedError(f"an array has rank {rank}; the limit is {MAX_RANK}", span)


def check_size(shape: Shape, span: Span | None = None) -> Shape:
    check_rank(shape.rank, span)
    elements = 1
    for size in shape.dims:
        elements *= max(size, 1)
    if elements > MAX_ELEMENTS:
        raise UnsupportedError(f"{shape} has too many elements; the limit is 2^48", span)
    return shape


def check_tuple(shape: TupleShape) -> TupleShape:
    depth, parts = shape.extent
    if depth > MAX_NESTING:
        raise too_deep(None)
    if parts > MAX_TUPLE_PARTS:
        raise UnsupportedError(f"a tuple holds over {MAX_TUPLE_PARTS:,} arrays, the limit")
    return shape


def check_memory(nbytes: int) -> None:
    """Addresses are then far from overflowing. Whether a device has the memory is known only when the program runs."""
    if nbytes > MAX_BYTES:
        raise UnsupportedError(f"the program needs {nbytes:,} bytes of memory; the limit is 2^50")


def too_deep(span: Span | None) -> UnsupportedError:
    return UnsupportedError(f"this is nested too deeply; the limit is {MAX_NESTING} levels", span)


def check_expansion(depth: int, instructions: int, span: Span | None = None) -> None:
    """Check a computation's `extent`."""
    if depth > MAX_NESTING:
        raise too_deep(span)
    if instructions > MAX_INSTRUCTIONS:
        raise UnsupportedError(f"the calls here expand to over {MAX_INSTRUCTIONS:,} instructions, the limit", span)
