"""Pointers, and the loads, stores, gathers and scatters through them."""

from __future__ import annotations

from hlow.ir.dtypes import PRED, S64, U8, DType
from hlow.llvm.builder import Kernel, kernel_of
from hlow.llvm.values import SCALAR_TYPES, Scope, Value, mangled, type_text


def stored_type(dtype: DType) -> DType:
    """In memory, pred and integers of under 8 bits take a byte."""
    return U8 if dtype.bits < 8 and not dtype.is_float else dtype


class Pointer:
    """An address. Through a `readonly` one, whose memory nothing changes meanwhile, loads get CSE and LICM."""

    def __init__(self, scope: Scope, name: str, *, space: int = 0, readonly: bool = False) -> None:
        self.scope, self.name = scope, name
        self.k = kernel_of(self)
        self.space, self.readonly = space, readonly
        self.type = f"ptr addrspace({space})" if space else "ptr"

    def __repr__(self) -> str:
        return f"{self.type} {self.name}"

    @classmethod
    def parameter(cls, k: Kernel, attributes: str = "", *, space: int = 0, readonly: bool = False) -> Pointer:
        pointer = cls(k.root, k.fresh(), space=space, readonly=readonly)
        k.parameters.append(f"{pointer.type} {attributes}{' readonly' if readonly else ''} {pointer.name}")
        return pointer

    def as_parameter_of(self, k: Kernel) -> Pointer:
        return Pointer.parameter(k, space=self.space)

    @staticmethod
    def stack(k: Kernel, nbytes: int, align: int = 64) -> Pointer:
        name = k.fresh()
        k.stack_slots.append(f"{name} = alloca [{nbytes} x i8], align {align}{k.unit.stack_space}")
        pointer = Pointer(k.root, name, space=5 if k.unit.stack_space else 0)
        # LLVM 22's SROA makes invalid code of a slot that has only vector stores, out of order, and one load.
        k.stack_slots.append(k.call_text("void", f"@llvm.lifetime.start.p{pointer.space}", pointer))
        return pointer

    @staticmethod
    def table(k: Kernel, data: bytes) -> Pointer:
        return Pointer(k.root, k.unit.table(data), readonly=True)

    @staticmethod
    def select(which: Value, x: Pointer, y: Pointer) -> Pointer:
        address = x.k.pure(S64, 1, f"select {which}, {x}, {y}", which, x, y)
        return Pointer(address.scope, address.name, space=x.space)

    def at(self, offset: Value | int, dtype: DType = U8) -> Pointer:
        """This address plus a number of elements."""
        if isinstance(offset, int) and offset == 0:
            return self
        text = f"getelementptr {SCALAR_TYPES[stored_type(dtype)]}, {self.type} {self.name},"
        if isinstance(offset, Value):
            address = self.k.pure(S64, 1, f"{text} {offset.type} {offset.name}", self, offset)
        else:
            address = self.k.pure(S64, 1, f"{text} i64 {offset}", self)
        moved = object.__new__(type(self))  # a subclass keeps what it knows; `copy.copy` is too slow for this
        moved.__dict__.update(self.__dict__, scope=address.scope, name=address.name)
        return moved

    def load(self, dtype: DType, lanes: int = 1, *, align: int = 0) -> Value:
        stored = stored_type(dtype)
        text = f"load {type_text(stored, lanes)}, {self}, align {align or dtype.itemsize}"
        return from_stored(self._read(stored, lanes, text), dtype)

    def store(self, value: Value, *, align: int = 0) -> None:
        self.k.do(f"store {to_stored(value)}, {self}, align {align or value.dtype.itemsize}")

    def load_pointer(self, slot: Value | int = 0, *, readonly: bool = False) -> Pointer:
        """An entry of the array of addresses that this points to."""
        entry = self.at(slot, S64)
        address = entry._read(S64, 1, f"load ptr, {entry}, align 8")
        return Pointer(address.scope, address.name, readonly=readonly)

    def store_pointer(self, pointer: Pointer, slot: Value | int = 0) -> None:
        self.k.do(f"store {pointer}, {self.at(slot, S64)}, align 8")

    def gather(self, offsets: Value, dtype: DType) -> Value:
        """The element at each lane's offset."""
        stored, lanes = stored_type(dtype), offsets.lanes
        addresses, suffix = self._addresses(offsets, stored)
        every, nothing = self.k.constant(True, PRED, lanes), self.k.poison(stored, lanes)
        operands = f"<{lanes} x {self.type}> {addresses.name}", f"i32 {dtype.itemsize}", every, nothing
        text = self.k.call_text(nothing.type, f"@llvm.masked.gather.{suffix}", *operands)
        return from_stored(self._read(stored, lanes, text, addresses), dtype)

    def scatter(self, offsets: Value, value: Value) -> None:
        """Store each lane at its offset, the last lane last."""
        stored, lanes = to_stored(value.splat(offsets.lanes)), offsets.lanes
        addresses, suffix = self._addresses(offsets, stored.dtype)
        operands = stored, f"<{lanes} x {self.type}> {addresses.name}", f"i32 {value.dtype.itemsize}"
        every = self.k.constant(True, PRED, lanes)
        self.k.do(self.k.call_text("void", f"@llvm.masked.scatter.{suffix}", *operands, every))

    def copy_from(self, source: Pointer, nbytes: Value | int, *, may_overlap: bool = False) -> None:
        size = self.k.as_value(nbytes, S64)
        symbol = f"@llvm.{'memmove' if may_overlap else 'memcpy'}.p{self.space}.p{source.space}.{size.type}"
        self.k.do(self.k.call_text("void", symbol, self, source, size, "i1 false"))

    def zero(self, nbytes: Value | int) -> None:
        size = self.k.as_value(nbytes, S64)
        self.k.do(self.k.call_text("void", f"@llvm.memset.p{self.space}.{size.type}", self, "i8 0", size, "i1 false"))

    def prefetch(self) -> None:
        self.k.do(self.k.call_text("void", f"@llvm.prefetch.p{self.space}", self, "i32 0", "i32 3", "i32 1"))

    def _addresses(self, offsets: Value, stored: DType) -> tuple[Value, str]:
        text = f"getelementptr {type_text(stored)}, {self}, {offsets}"
        suffix = f"{mangled(stored, offsets.lanes)}.v{offsets.lanes}p{self.space}"
        return self.k.pure(S64, offsets.lanes, text, self, offsets), suffix

    def _read(self, dtype: DType, lanes: int, text: str, *operands: Value) -> Value:
        return self.k.pure(dtype, lanes, text, self, *operands) if self.readonly else self.k.here(dtype, lanes, text)


def from_stored(value: Value, dtype: DType) -> Value:
    return value.ne(0) if dtype is PRED else value.cast(dtype)


def to_stored(value: Value) -> Value:
    if stored_type(value.dtype) is value.dtype:
        return value
    unsigned = value if value.dtype is PRED else value.bitcast(DType.integer(value.dtype.bits, signed=False))
    return unsigned.cast(U8)  # ml_dtypes leaves the spare bits zero, whatever the sign
