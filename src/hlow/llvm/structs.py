"""C structs, declared once, and read and written alike by Python and by runtime functions.

class Tally(Struct):
    count = Field()
    kind = Field(S32)

Tally(address).count += 1   # done now if `address` is a number, and emitted if it is a `Value`
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable
from typing import Any, ClassVar, Self

from hlow.indexing.rounding import round_up
from hlow.ir.dtypes import S32, S64, U8, DType
from hlow.llvm.runtime_functions import WORD, RuntimeFunction, Word, immortal
from hlow.llvm.symbols import Symbol
from hlow.llvm.values import Value

CACHE_LINE = 128  # the widest, and the pair that x86 fetches together
_C_TYPES: dict[DType, Any] = {S64: ctypes.c_int64, S32: ctypes.c_int32, U8: ctypes.c_uint8}


class Struct:
    nbytes: ClassVar[int] = 0

    def __init__(self, address: Word) -> None:
        self.address: Any = address

    @classmethod
    def new(cls, **fields: int) -> Self:
        """A struct of zeros that lasts as long as this object."""
        memory = ctypes.create_string_buffer(cls.nbytes + CACHE_LINE)
        struct = cls(round_up(ctypes.addressof(memory), CACHE_LINE))
        vars(struct)["memory"] = memory
        struct.fill(**fields)
        return struct

    @classmethod
    def forever(cls, **fields: int) -> Self:
        return immortal(cls.new(**fields))

    @classmethod
    def singleton(cls, **fields: int) -> Self:
        """The only one of its class. Runtime functions refer to it by name, so their code can be cached."""
        return cls(Symbol(f"{cls.__module__}.{cls.__qualname__}", cls.forever(**fields).address))

    @classmethod
    def nth(cls, first: Word, number: Word) -> Self:
        """An element of an array of these."""
        return cls(first + number * round_up(cls.nbytes, WORD))

    def seen_by(self, k: RuntimeFunction) -> Self:
        """This struct, as a runtime function reads and writes it."""
        return type(self)(k.memory_at(self.address, self.nbytes))

    def fill(self, **fields: Word) -> None:
        kind: Any = type(self)
        target = self if isinstance(self.address, Value) else _c_type(kind).from_address(self.address)
        for name, value in fields.items():
            setattr(target, name, value)

    def field_address(self, name: str) -> Any:
        return self.address + getattr(type(self), name).offset

    def clear(self) -> None:
        ctypes.memset(self.address, 0, self.nbytes)


class Bytes:
    """Bytes within a struct. Reading it gives their address."""

    def __init__(self, nbytes: int, align: int = WORD) -> None:
        self.nbytes, self.align = nbytes, align

    def __set_name__(self, owner: type[Struct], name: str) -> None:
        self.offset = round_up(owner.nbytes, self.align)
        owner.nbytes = self.offset + self.nbytes

    def __get__(self, struct: Struct | None, owner: type | None = None) -> Any:
        return self if struct is None else struct.address + self.offset


class Field(Bytes):
    """An integer or an address."""

    def __init__(self, dtype: DType = S64, *, atomic: bool = False, align: int = 0) -> None:
        super().__init__(dtype.itemsize, align or dtype.itemsize)
        self.dtype, self.is_atomic = dtype, atomic

    def __get__(self, struct: Struct | None, owner: type | None = None) -> Any:
        if struct is None:
            return self
        address = struct.address + self.offset
        if isinstance(address, Value):
            return _function_of(address).load(address, self.dtype, atomic=self.is_atomic)
        return _C_TYPES[self.dtype].from_address(address).value

    def __set__(self, struct: Struct, value: Word) -> None:
        address = struct.address + self.offset
        if isinstance(address, Value):
            _function_of(address).store(address, value, self.dtype, atomic=self.is_atomic)
        else:
            _C_TYPES[self.dtype].from_address(address).value = value


@functools.cache
def _c_type(kind: Any) -> Any:
    """The same struct in ctypes, which fills it in a tenth of the time."""
    known = {name: x for each in reversed(kind.__mro__) for name, x in vars(each).items() if isinstance(x, Field)}
    fields: list[tuple[str, Any]] = []
    end = 0
    for name, field in known.items():
        fields += (f"before_{name}", ctypes.c_char * (field.offset - end)), (name, _C_TYPES[field.dtype])
        end = field.offset + field.nbytes
    return type(kind.__name__, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


class Words:
    """An array of words that lasts as long as this object."""

    def __init__(self, words: Iterable[int]) -> None:
        values = list(words)
        self._memory = (ctypes.c_int64 * max(1, len(values)))(*values)
        self.address = ctypes.addressof(self._memory)


def words_at(address: int, count: int) -> list[int]:
    return (ctypes.c_int64 * count).from_address(address)[:] if count else []


def _function_of(value: Value) -> RuntimeFunction:
    assert isinstance(value.kernel, RuntimeFunction)
    return value.kernel
