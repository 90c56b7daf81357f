"""Custom calls to typed handlers: their call frames and stages. In XLA: CallFrame, and CustomCallThunk::CallTypedFFI.

The structs are those of xla/ffi/api/c_api.h. Most begin with their own size and a pointer to extensions.
"""

from __future__ import annotations

import ctypes
import itertools
import struct
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hlow.errors import UnsupportedError
from hlow.frontends.mlir.typed_attributes import typed_attributes
from hlow.ir import AnyShape, DType, Node
from hlow.ir.dtypes import BY_TEXT, S32
from hlow.ir.host_calls import declared_operands, opaque_of
from hlow.llvm.runtime_functions import WORD, RuntimeFunction
from hlow.llvm.structs import Bytes, Field, Struct
from hlow.llvm.values import Value
from hlow.runtime.custom_calls import ffi_api
from hlow.runtime.custom_calls.ffi_api import Context, State
from hlow.runtime.custom_calls.ffi_tasks import wait_for
from hlow.runtime.custom_calls.native_sites import NativeSite, Pointer, fill_frame, with_tokens
from hlow.runtime.custom_calls.registry import STAGES, CustomCallTarget, name_of

# XLA's PrimitiveType, by number. It packs elements of under a byte, which hlow does not, so those are left out.
_PRIMITIVE_TYPES = (
    "- pred s8 s16 s32 s64 u8 u16 u32 u64 f16 f32 f64 - - c64 bf16 token c128 f8e5m2 f8e4m3fn - - f8e4m3b11fnuz "
    "f8e5m2fnuz f8e4m3fnuz - - f8e4m3 f8e3m4 - - - f8e8m0fnu"
)
_TYPE_NUMBERS = {BY_TEXT[name]: i for i, name in enumerate(_PRIMITIVE_TYPES.split()) if name != "-"}
_BUFFER = _METADATA_EXTENSION = 1
_ARRAY, _DICTIONARY, _SCALAR, _STRING = range(1, 5)


class CallFrame(Struct):
    head = Bytes(3 * WORD)
    context = Field()
    stage = Field(S32)
    contents = Bytes(16 * WORD)  # the arguments, the results and the attributes
    future = Field()  # not counted in its size


class Metadata(Struct):
    size = Field()
    version_head = Bytes(2 * WORD)
    major = Field(S32)
    minor = Field(S32)
    traits_and_state_type = Bytes(2 * WORD)


class TypedSite(NativeSite):
    """`instantiate` runs now, on null buffers, and its state lasts as long as this. The others run at each call."""

    def __init__(self, node: Node, target: CustomCallTarget, device_number: Callable[[], int]) -> None:
        super().__init__(node, target)
        frame, numbers, handlers = self.frame, itertools.count(), target.addresses
        self._contents = [
            *self._buffers(declared_operands(node), numbers),
            *self._buffers(node.type, numbers),
            *self._dictionary(self._attributes()),
        ]
        self._ordinal, state = ctypes.CFUNCTYPE(ctypes.c_int64)(device_number), State.new()
        weakref.finalize(self, ffi_api.delete_state, state).atexit = False  # a thread may still be running then
        version = self._version(handlers["execute"])
        context = [version, ctypes.cast(self._ordinal, ctypes.c_void_p).value or 0, state.address]
        self._add_call_frame(frame.add(*context, *[0] * (Context.nbytes // WORD - len(context))))
        first, *rest = (handlers.get(stage, 0) for stage in STAGES)
        self._run_now(first, 0, 0, 0)
        self.has_state = bool(state.value)
        self.native = self.native_for(_call_stages, frame.template(), 0, *rest)

    def _run_now(self, *handlers: int) -> None:
        self.invoke(self.native_for(_call_stages, self.frame.template(), *handlers), [0] * len(self.shapes))

    def _add_call_frame(self, context: Pointer, extension: int = 0) -> None:
        self.frame.add(CallFrame.nbytes - WORD, extension, ffi_api.table(), context, 0, *self._contents, 0)

    def _version(self, execute: int) -> int:
        """The minor version of the headers that a handler was built with."""
        frame, metadata = self.frame, Metadata.new(size=Metadata.nbytes)
        extension = frame.constant([4 * WORD, _METADATA_EXTENSION, 0, metadata.address])
        self._add_call_frame(frame.add(*[0] * (Context.nbytes // WORD)), extension)
        self._run_now(0, 0, 0, execute)
        if metadata.major != 0 or not 1 <= metadata.minor <= ffi_api.NEWEST:
            raise self._refusal(
                f"has a handler for version {metadata.major}.{metadata.minor} of XLA's FFI, "
                f"and hlow has 0.1 to 0.{ffi_api.NEWEST}"
            )
        return int(metadata.minor)

    def _buffers(self, shape: AnyShape, numbers: Iterator[int]) -> list[int | Pointer]:
        """XLA_FFI_Args or XLA_FFI_Rets."""
        frame, buffers = self.frame, []
        for x in with_tokens(shape):
            data = 0 if x.holds_token else Pointer(next(numbers))
            buffers.append(frame.add(6 * WORD, 0, self._type(x.dtype), data, x.rank, frame.constant(x.dims)))
        return [5 * WORD, 0, len(buffers), self._enums([_BUFFER] * len(buffers)), frame.add(*buffers)]

    def _attributes(self) -> dict[str, Any]:
        attributes = typed_attributes(opaque_of(self.node).decode(errors="surrogateescape").strip() or "{}")
        if attributes is None:
            raise self._refusal("is typed, so its backend_config must be a dictionary")
        return attributes

    def _dictionary(self, attributes: Mapping[str, Any]) -> list[int]:
        """XLA_FFI_Attrs. A handler searches the names by bisection."""
        frame, names = self.frame, sorted(attributes, key=_encoded)
        values = [self._attribute(name, attributes[name]) for name in names]
        kinds, addresses = [kind for kind, _ in values], [frame.constant(words) for _, words in values]
        spans = [frame.constant(self._span(name)) for name in names]
        return [6 * WORD, 0, len(names), self._enums(kinds), frame.constant(spans), frame.constant(addresses)]

    def _attribute(self, name: str, value: Any) -> tuple[int, list[int]]:
        if isinstance(value, dict):
            return _DICTIONARY, self._dictionary(value)
        if isinstance(value, str):
            return _STRING, self._span(value)
        if not isinstance(value, np.generic | np.ndarray):
            raise self._refusal(f"has an attribute {name} that is no number, string, dense array or dictionary")
        dtype, data = self._type(DType.of(value.dtype)), self.frame.data(value.tobytes())
        return (_ARRAY, [dtype, value.size, data]) if isinstance(value, np.ndarray) else (_SCALAR, [dtype, data])

    def _span(self, text: str) -> list[int]:
        return [self.frame.data(_encoded(text)), len(_encoded(text))]

    def _enums(self, values: Sequence[int]) -> int:
        return self.frame.data(struct.pack(f"{len(values)}i", *values))

    def _type(self, dtype: DType) -> int:
        if dtype not in _TYPE_NUMBERS:
            raise self._refusal(f"takes {dtype}, which hlow cannot pass to a typed handler")
        return _TYPE_NUMBERS[dtype]

    def _refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(f"{name_of(self.node)} {reason}", self.node.span)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _call_stages(k: RuntimeFunction, site: Value, buffers: Value, run_id: Value) -> Value:
    """`site` has a Template, and then a handler or 0 for each stage."""
    frame, error = CallFrame(fill_frame(k, k.load(site), buffers)), k.variable(k.word(0))
    context = Context(frame.context)
    context.fill(run_id=run_id)
    for stage in range(len(STAGES)):
        handler = k.load(site + (1 + stage) * WORD)
        with k.when(handler.ne(0) & error.get().eq(0)):
            frame.fill(stage=stage, future=0)
            error.set(ffi_api.call_handler(k, handler, frame.address))
            with k.when(error.get().eq(0) & frame.future.ne(0)):
                error.set(k.call(wait_for, frame.future))
    for stage in reversed(range(len(STAGES) - 1)):
        state = State.nth(context.later_states, stage)
        with k.when(state.deleter.ne(0)):
            k.call(state.deleter, state.value)
    return error.get()
