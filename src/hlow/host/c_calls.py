"""Calls to C functions, in the conventions of XLA's CPU back end."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hlow.errors import ExecutionError
from hlow.host.status import Status
from hlow.host.trees import Array
from hlow.ir import AnyShape, DType, Node, Shape, TupleShape
from hlow.ir.attributes import Config
from hlow.ir.shapes import inverse_permutation

_ALIGNMENT = 64  # XLA's buffers have it, so C code may count on it
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t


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
    if (failure := _invoke(address, convention, arguments, opaque_of(node))) is not None:
        raise ExecutionError(f'the custom call "{node.attrs["custom_call_target"]}" failed: {failure}', node.span)
    for output, array in zip(outputs, results):
        output[...] = array


def declared_operands(node: Node) -> TupleShape:
    """A custom call's operands, in the layouts that it wants them in."""
    return TupleShape(node.attrs["operand_layout_constraints"] or tuple(x.type for x in node.operands))


def aliased_leaves(node: Node) -> list[tuple[int, int]]:
    """Each array of a custom call's result that shares memory with an array of its operands, and that one."""
    operands = declared_operands(node)
    return [
        pair
        for alias in node.attrs["output_to_operand_aliasing"]
        for pair in zip(_leaves_at(node.type, alias.output), _leaves_at(operands, (alias.operand, *alias.path)))
    ]


def opaque_of(node: Node) -> bytes:
    config = node.attrs["backend_config"]
    return (config.text if isinstance(config, Config) else str(config)).encode(errors="surrogateescape")


def _invoke(address: int, convention: str, pointers: list[Any], opaque: bytes) -> str | None:
    """Make the call, and give the message of its failure if it fails."""
    status = Status()
    extras: dict[str, list[Any]] = {
        "original": [],
        "status": [ctypes.pointer(status)],
        "unified": [ctypes.c_char_p(opaque), _SIZE(len(opaque)), ctypes.pointer(status)],
    }
    arguments = pointers + extras[convention]
    ctypes.CFUNCTYPE(None, *map(type, arguments))(address)(*arguments)
    return status.take_failure()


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


def _leaves_at(shape: AnyShape, path: Sequence[int]) -> range:
    """Which of a shape's arrays lie under a tuple path."""
    first = 0
    for index in path:
        assert isinstance(shape, TupleShape)
        first += len(list(TupleShape(shape.elements[:index]).leaves()))
        shape = shape.elements[index]
    return range(first, first + len(list(shape.leaves())))
