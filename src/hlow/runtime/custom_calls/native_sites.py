"""What all calls of C functions share: a frame that is prepared once, and errors. In XLA: CallFrameBuilder.

A frame is whatever a call passes in memory. Each call copies its template to the stack and relocates it, so several
threads may be in one call site at once.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from hlow.errors import ExecutionError
from hlow.ir import AnyShape, Node, Shape
from hlow.ir.host_calls import CallSite
from hlow.ir.trees import Array
from hlow.llvm.runtime_functions import WORD, Function, RuntimeFunction, Word, address_in, addresses_of
from hlow.llvm.structs import Bytes, Field, Struct, Words
from hlow.llvm.values import Value
from hlow.runtime.custom_calls.registry import CustomCallTarget, name_of

# Abseil's status codes, by number. An untyped call's error has none.
CODES = (
    *("", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND", "ALREADY_EXISTS"),
    *("PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "ABORTED", "OUT_OF_RANGE", "UNIMPLEMENTED"),
    *("INTERNAL", "UNAVAILABLE", "DATA_LOSS", "UNAUTHENTICATED"),
)
_IN_FRAME = -1
_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 3)


class Error(Struct):
    """One block from malloc."""

    code = Field()
    message = Bytes(0)  # ends in a zero


def new_error(k: RuntimeFunction, code: Value, text: Value, length: Value) -> Value:
    error = Error(k.call("calloc", length + (Error.nbytes + 1), 1))
    error.fill(code=code)
    k.call("memcpy", error.message, text, length)
    return k.word(error.address)


class Pointer(NamedTuple):
    """A word that is known only during a call: the address of a buffer, or of a place in the frame."""

    buffer: int = _IN_FRAME
    offset: int = 0


class Template(Struct):
    words = Field()
    length = Field()
    relocations = Field()  # pairs: a word's offset, and the `Pointer.buffer` whose address is added to it
    relocation_count = Field()
    root = Field()  # the offset of what was added last


class Frame:
    """Builds a Template. It owns all that the words point to."""

    def __init__(self) -> None:
        self._words: list[int] = []
        self._relocations: list[int] = []
        self._kept: list[Any] = []
        self._root = 0

    def add(self, *words: int | Pointer) -> Pointer:
        """Words that each call has its own copy of."""
        self._root = len(self._words) * WORD
        for word in words:
            if isinstance(word, Pointer):
                self._relocations += len(self._words) * WORD, word.buffer
            self._words.append(word.offset if isinstance(word, Pointer) else word)
        return Pointer(offset=self._root)

    def constant(self, words: Iterable[int]) -> int:
        """The address of words that calls share."""
        self._kept.append(memory := Words(words))
        return memory.address

    def data(self, value: bytes) -> int:
        """The address of bytes that calls share. A zero follows them."""
        return self.constant(memoryview(value + bytes(WORD - len(value) % WORD)).cast("q"))

    def template(self) -> int:
        words, relocations = self.constant(self._words), self.constant(self._relocations)
        return self.constant([words, len(self._words), relocations, len(self._relocations) // 2, self._root])


def fill_frame(k: RuntimeFunction, address: Word, buffers: Value) -> Value:
    """Emit the making of a frame on the stack, from the Template at `address`, and give its root."""
    template = Template(address)
    frame = k.stack(template.length)
    k.call("memcpy", frame, template.words, template.length * WORD)
    with k.loop(template.relocations, template.relocations + template.relocation_count * (2 * WORD), 2 * WORD) as pair:
        place, buffer = frame + k.load(pair), k.load(pair + WORD)
        with k.when(buffer.eq(_IN_FRAME)):
            k.store(place, frame + k.load(place))
        with k.otherwise():
            k.store(place, k.load(buffers + buffer * WORD))
    return k.word(frame + template.root)


def with_tokens(shape: AnyShape) -> Iterator[Shape]:
    """As `leaves`, but a token takes a place too."""
    if isinstance(shape, Shape):
        yield shape
    else:
        for element in shape.elements:
            yield from with_tokens(element)


class NativeSite(CallSite):
    """Generated code calls it directly. Any other device calls the same function, through ctypes."""

    def __init__(self, node: Node, target: CustomCallTarget) -> None:
        super().__init__(node)
        self.frame = Frame()
        self._target = target  # its code may live no longer than this, and the registry may drop it

    def native_for(self, function: Function, *words: int) -> tuple[int, int]:
        """A runtime function, and the address of these words as its first argument. Loops call it, so it is hot."""
        return addresses_of(function, optimise=True)[0], self.frame.constant(words)

    def __call__(self, buffers: Sequence[Array]) -> None:
        self.invoke(self.native, map(address_in, buffers))

    def invoke(self, native: tuple[int, int], addresses: Iterable[int]) -> None:
        (function, argument), buffers, run_id = native, Words(addresses), Words([0])
        if error := _Entry(function)(argument, buffers.address, run_id.address):
            self.raise_error(error)

    def raise_error(self, error: int) -> None:
        code, message = Error(error).code, ctypes.string_at(Error(error).message).decode(errors="replace")
        ctypes.CDLL(None).free(ctypes.c_void_p(error))
        kind = f"{CODES[code]}: " if 0 < code < len(CODES) else ""
        raise ExecutionError(f"{name_of(self.node)} failed: {kind}{message}", self.node.span)
