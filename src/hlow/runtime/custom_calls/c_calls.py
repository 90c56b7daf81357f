"""Custom calls to C functions, in XLA's untyped conventions."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hlow.errors import ExecutionError
from hlow.ir import AnyShape, DType, Node, Shape, TupleShape
from hlow.ir.host_calls import aliased_leaves, declared_operands, opaque_of
from hlow.ir.shapes import inverse_permutation
from hlow.ir.trees import Array
from hlow.runtime.custom_calls.status import CustomCallStatus

_ALIGNMENT = 64  # XLA's buffers have it, so C code may count on it
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_StreamCall = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, ctypes.c_char_p, _SIZE, _POINTER)


def call_c(address: int, convention: str, node: Node, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    """Call a C function on copies of the arrays, each aligned and in the layout that the call declares."""
    operands = declared_operands(node)
    given, aliased = [_memory_for(shape) for shape in operands.leaves()], dict(aliased_leaves(node))
    made = [given[aliased[i]] if i in aliased else _memory_for(shape) for i, shape in enumerate(node.type.leaves())]
    sources, results = list(map(_laid_out, operands.leaves(), given)), list(map(_laid_out, node.type.leaves(), made))
    for source, array in zip(sources, inputs):
        source[...] = array
    tables: list[Any] = []
    arguments = [_pointer(node.type, iter(results), tables), _pointer(operands, iter(sources), tables)]
    _raise_failure(node, _invoke(address, convention, arguments, opaque_of(node)))
    for output, array in zip(outputs, results):
        output[...] = array


def call_c_on_stream(address: int, node: Node, stream: int, addresses: Sequence[int]) -> None:
    """XLA's convention on a GPU. A function that takes no status is passed one all the same, which C allows."""
    shapes = TupleShape((*[x.type for x in node.operands], node.type))
    buffers = np.fromiter(_with_tokens(shapes, iter(addresses)), np.uint64)
    opaque, status = opaque_of(node), CustomCallStatus()
    _StreamCall(address)(stream, buffers.ctypes.data, opaque, len(opaque), ctypes.addressof(status))
    _raise_failure(node, status)


def _raise_failure(node: Node, status: CustomCallStatus) -> None:
    if (failure := status.take_failure()) is not None:
        raise ExecutionError(f'the custom call "{node.attrs["custom_call_target"]}" failed: {failure}', node.span)


def _with_tokens(shape: AnyShape, addresses: Iterator[int]) -> Iterator[int]:
    """A token takes a place among the buffers, and is null."""
    if isinstance(shape, TupleShape):
        for element in shape.elements:
            yield from _with_tokens(element, addresses)
    else:
        yield 0 if shape.dtype is DType.TOKEN else next(addresses)


def _invoke(address: int, convention: str, pointers: list[Any], opaque: bytes) -> CustomCallStatus:
    status = CustomCallStatus()
    extras: dict[str, list[Any]] = {
        "original": [],
        "status": [ctypes.pointer(status)],
        "unified": [ctypes.c_char_p(opaque), _SIZE(len(opaque)), ctypes.pointer(status)],
    }
    arguments = pointers + extras[convention]
    ctypes.CFUNCTYPE(None, *map(type, arguments))(address)(*arguments)
    return status


def _memory_for(shape: Shape) -> Array:
    memory = np.zeros(shape.nbytes + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :]


def _laid_out(shape: Shape, memory: Array) -> Array:
    """An array of this shape, whose elements lie in the order of the shape's layout."""
    order = range(shape.rank) if shape.layout is None else shape.layout[::-1]
    stored = np.ndarray([shape.dims[d] for d in order], shape.dtype.numpy, memory)
    return stored.transpose(inverse_permutation(order))


def _pointer(shape: AnyShape, buffers: Iterator[Array], tables: list[Any]) -> ctypes.c_void_p:
    """An array's data, a table of pointers for a tuple, or null for a token. `tables` keeps the tables alive."""
    if isinstance(shape, TupleShape):
        entries = [_pointer(element, buffers, tables) for element in shape.elements]
        tables.append((_POINTER * len(entries))(*entries))
        return _POINTER(ctypes.addressof(tables[-1]))
    return _POINTER(None if shape.dtype is DType.TOKEN else next(buffers).ctypes.data)
