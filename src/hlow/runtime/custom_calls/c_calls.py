"""Custom calls to C functions, in the untyped conventions. In XLA: CustomCallThunk::CallUntypedAPI."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterator, Sequence

from hlow.errors import ExecutionError
from hlow.ir import AnyShape, Node, TupleShape
from hlow.ir.dtypes import U8
from hlow.ir.host_calls import declared_operands, opaque_of
from hlow.llvm.runtime_functions import WORD, RuntimeFunction
from hlow.llvm.structs import Words
from hlow.llvm.values import Value
from hlow.runtime.custom_calls.native_sites import NativeSite, Pointer, fill_frame, new_error, with_tokens
from hlow.runtime.custom_calls.registry import CustomCallTarget, name_of
from hlow.runtime.custom_calls.status import CustomCallStatus

_POINTER = ctypes.c_void_p
_StreamCall = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, ctypes.c_char_p, ctypes.c_size_t, _POINTER)


class UntypedSite(NativeSite):
    """Every function is passed five words, which C allows, and the last is always the status."""

    def __init__(self, node: Node, target: CustomCallTarget) -> None:
        super().__init__(node, target)
        frame, numbers, opaque = self.frame, itertools.count(), opaque_of(node)
        operands, result = self._pointer(declared_operands(node), numbers), self._pointer(node.type, numbers)
        status = frame.add(*[0] * (ctypes.sizeof(CustomCallStatus) // WORD))
        third = frame.data(opaque) if target.convention == "unified" else status
        frame.add(result, operands, third, len(opaque), status)
        self.native = self.native_for(_call_untyped, frame.template(), target.addresses["execute"])

    def _pointer(self, shape: AnyShape, numbers: Iterator[int]) -> Pointer | int:
        """An array's data, a table of pointers for a tuple, or null for a token."""
        if isinstance(shape, TupleShape):
            return self.frame.add(*[self._pointer(element, numbers) for element in shape.elements])
        return 0 if shape.holds_token else Pointer(next(numbers))


def _call_untyped(k: RuntimeFunction, site: Value, buffers: Value, run_id: Value) -> Value:
    frame = fill_frame(k, k.load(site), buffers)
    *arguments, status = [k.load(frame + i * WORD) for i in range(5)]
    k.call(k.load(site + WORD), *arguments, status)
    k.return_if(k.load(status + CustomCallStatus.failed.offset, U8).eq(0), 0)  # type: ignore[attr-defined]
    text, length = k.load(status), k.load(status + CustomCallStatus.length.offset)
    error = k.call(new_error, 0, text, k.choose(text.eq(0), 0, length))
    with k.when(text.ne(status + CustomCallStatus.short_text.offset)):
        k.call("free", text)
    return error


def call_on_stream(node: Node, target: CustomCallTarget, stream: int, addresses: Sequence[int]) -> None:
    """XLA's convention on a GPU. A token is a null buffer."""
    shapes, remaining = with_tokens(TupleShape((declared_operands(node), node.type))), iter(addresses)
    buffers = Words(0 if shape.holds_token else next(remaining) for shape in shapes)
    opaque, status = opaque_of(node), CustomCallStatus()
    _StreamCall(target.addresses["execute"])(stream, buffers.address, opaque, len(opaque), ctypes.addressof(status))
    if (failure := status.take_failure()) is not None:
        raise ExecutionError(f"{name_of(node)} failed: {failure}", node.span)
