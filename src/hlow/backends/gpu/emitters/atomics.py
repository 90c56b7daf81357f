"""Atomic updates: a native read-modify-write where there is one, and else a compare-and-swap loop."""

from __future__ import annotations

from hlow.backends.gpu.dialects.thread import GpuPointer, Thread
from hlow.codegen.arrays import Buffer
from hlow.codegen.elementwise import apply
from hlow.codegen.indices import value_of
from hlow.indexing import Index
from hlow.ir import DType, Op
from hlow.ir.dtypes import BF16, F16, F32, PRED, U32, U64
from hlow.llvm.pointers import Pointer, from_stored, stored_type, to_stored
from hlow.llvm.values import Value

_INTEGER_OPCODES = {Op.ADD: "add", Op.AND: "and", Op.OR: "or", Op.XOR: "xor", Op.MAXIMUM: "max", Op.MINIMUM: "min"}
_NARROW_TYPES = {F16: "half", BF16: "bfloat"}
# An f32 this large absorbs any subnormal, and no sum with it is one.
_CLEAR_OF_SUBNORMALS = 2.0**-100


def combine_atomically(thread: Thread, buffer: Buffer, offset: Index, op: Op, value: Value) -> None:
    """Replace an element `x` by `op(x, value)`."""
    k, dtype = thread.k, value.dtype
    if dtype.is_integer and dtype.bits >= 32 and op in _INTEGER_OPCODES:
        unsigned = op in (Op.MAXIMUM, Op.MINIMUM) and not dtype.is_signed
        opcode = f"u{_INTEGER_OPCODES[op]}" if unsigned else _INTEGER_OPCODES[op]
        _read_modify_write(thread, opcode, buffer.address(offset), value)
    elif not (dtype.is_float and op is Op.ADD and thread.has_atomic_add(dtype)):
        _compare_and_swap(thread, buffer, offset, op, value)
    elif dtype is F32 and thread.flushes_atomic_sums:
        with k.when(abs(value) >= _CLEAR_OF_SUBNORMALS):
            _read_modify_write(thread, "fadd", buffer.address(offset), value)
        with k.otherwise():
            _compare_and_swap(thread, buffer, offset, op, value)
    else:
        _read_modify_write(thread, "fadd", buffer.address(offset), value)


def _atomic(address: Pointer, dtype: DType) -> Pointer:
    assert isinstance(address, GpuPointer)
    return address.for_atomic(dtype.itemsize)


def _read_modify_write(thread: Thread, opcode: str, address: Pointer, value: Value) -> None:
    k, operand = thread.k, str(value)
    if narrow := _NARROW_TYPES.get(value.dtype):
        operand = f"{narrow} {k.here(value.dtype, 1, f'bitcast {value} to {narrow}').name}"
    text = f"atomicrmw {opcode} {_atomic(address, value.dtype)}, {operand} {thread.atomic_scope} monotonic"
    k.here(value.dtype, 1, text + thread.atomic_notes)


def _compare_and_swap(thread: Thread, buffer: Buffer, offset: Index, op: Op, value: Value) -> None:
    """A narrow element is changed within its enclosing word, which is why buffers are padded to four bytes."""
    k, dtype = thread.k, buffer.shape.dtype
    word = U64 if dtype.itemsize == 8 else U32
    bits = DType.integer(8 * dtype.itemsize, signed=False)
    count = word.itemsize // dtype.itemsize
    address = _atomic(buffer.pointer.at(value_of(k, offset // count), word), word)
    shift = value_of(k, offset % count * bits.bits).cast(word)
    ordering = f"{thread.atomic_scope} monotonic"
    seen = k.variable(k.here(word, 1, f"load atomic i{word.bits}, {address} {ordering}, align {word.itemsize}"))
    with k.repeat() as leave_if:
        old = seen.get()
        element = apply(op, from_stored((old >> shift).cast(bits).bitcast(stored_type(dtype)), dtype), value)
        others = old & ~(k.constant(bits.max, word) << shift)
        new = others | (to_stored(element).bitcast(bits).cast(word) << shift)
        leave_if(new.eq(old))
        outcome = k.here(word, 1, f"cmpxchg {address}, {old}, {new} {ordering} monotonic").name
        seen.set(k.here(word, 1, f"extractvalue {{i{word.bits}, i1}} {outcome}, 0"))
        leave_if(k.here(PRED, 1, f"extractvalue {{i{word.bits}, i1}} {outcome}, 1"))
