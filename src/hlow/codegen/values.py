"""Emitted scalars and vectors, and the scopes that hold their text."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from hlow.ir.dtypes import F32, F64, PRED, DType

if TYPE_CHECKING:
    from hlow.codegen.kernel import Kernel

# Narrow floats are held as their bits: only `convert` knows what those mean.
SCALAR_TYPES = {
    dtype: {F32: "float", F64: "double"}.get(dtype, f"i{8 * dtype.itemsize if dtype.is_float else dtype.bits}")
    for dtype in DType
}


def type_text(dtype: DType, lanes: int = 1) -> str:
    return SCALAR_TYPES[dtype] if lanes == 1 else f"<{lanes} x {SCALAR_TYPES[dtype]}>"


def literal(dtype: DType, value: Any) -> str:
    """LLVM's spelling of a scalar. An integer wraps, and a float is rounded to the type."""
    if dtype is PRED:
        return "true" if value else "false"
    if not dtype.is_float:
        half = 1 << (dtype.bits - 1)
        return str((int(value) + half) % (2 * half) - half)
    with np.errstate(over="ignore"):
        number = np.asarray(value, dtype.numpy)
    if dtype.is_narrow_float:
        return str(number.view(f"i{dtype.itemsize}"))
    if math.isnan(number):  # by its bits, since a Python float may change a NaN's payload
        return f"bitcast (i{dtype.bits} {number.view(f'i{dtype.itemsize}')} to {SCALAR_TYPES[dtype]})"
    return "0x" + struct.pack(">d", float(number)).hex()


class Scope:
    """A function's body, a loop's or a branch's. Its values can be used only while it is open."""

    __slots__ = ("depth", "floor", "is_open", "kernel", "lines", "parent")

    def __init__(self, kernel: Kernel, parent: Scope | None, *, is_branch: bool) -> None:
        self.kernel, self.parent = kernel, parent
        self.depth: int = parent.depth + 1 if parent else 0
        # Work moves out of loops but not out of branches: a branch is there to skip it.
        self.floor: Scope = self if is_branch or parent is None else parent.floor
        self.lines: list[Any] = []  # text, and lists of it
        self.is_open = True


def _binary(floats: str, signed: str, unsigned: str = "", *, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Value | float) -> Value:
        x, y = self, other if isinstance(other, Value) else self.kernel.constant(other, self.dtype, self.lanes)
        if x.type != y.type or x.dtype is not y.dtype:
            x, y = self.kernel.unify(x, y)
        x, y = (y, x) if reflected else (x, y)
        assert not x.dtype.is_narrow_float, "convert a narrow float to f32 first"
        opcode = floats if x.dtype.is_float else signed if x.dtype.is_signed else unsigned or signed
        assert opcode, f"not an operation on {x.dtype}"
        return self.kernel.pure(
            PRED if "cmp" in opcode else x.dtype, x.lanes, f"{opcode} {x.type} {x.name}, {y.name}", x, y
        )

    return method


class Value:
    """An emitted scalar or vector. It keeps its dtype because LLVM's integers have no sign.

    Operators are LLVM's instructions, undefined cases and all (`//` and `%` round toward zero); HLO's are in
    `elementwise`. A Python number takes the other operand's type, and a scalar is spread over the other's lanes.
    """

    __slots__ = ("constant", "dtype", "kernel", "lanes", "name", "scope", "type")
    __array_ufunc__ = None

    def __init__(self, scope: Scope, dtype: DType, lanes: int, name: str, constant: Any = None) -> None:
        self.scope = scope  # the outermost in which it is known
        self.kernel = scope.kernel
        self.dtype, self.lanes, self.name = dtype, lanes, name
        self.type = SCALAR_TYPES[dtype] if lanes == 1 else f"<{lanes} x {SCALAR_TYPES[dtype]}>"
        self.constant = constant  # the number in every lane, if it is known while compiling

    def __repr__(self) -> str:
        """As an instruction's operand."""
        return f"{self.type} {self.name}"

    def __bool__(self) -> NoReturn:
        raise TypeError("this value is known only at run time; use k.when() or k.select()")

    __add__, __radd__ = _binary("fadd", "add"), _binary("fadd", "add", reflected=True)
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", reflected=True)
    __mul__, __rmul__ = _binary("fmul", "mul"), _binary("fmul", "mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("fdiv", ""), _binary("fdiv", "", reflected=True)
    __floordiv__, __mod__ = _binary("", "sdiv", "udiv"), _binary("", "srem", "urem")
    __and__, __or__, __xor__ = _binary("", "and"), _binary("", "or"), _binary("", "xor")
    __lshift__, __rlshift__ = _binary("", "shl"), _binary("", "shl", reflected=True)
    __rshift__, __rrshift__ = _binary("", "ashr", "lshr"), _binary("", "ashr", "lshr", reflected=True)
    __lt__, __le__ = _binary("fcmp olt", "icmp slt", "icmp ult"), _binary("fcmp ole", "icmp sle", "icmp ule")
    __gt__, __ge__ = _binary("fcmp ogt", "icmp sgt", "icmp ugt"), _binary("fcmp oge", "icmp sge", "icmp uge")
    eq, ne = _binary("fcmp oeq", "icmp eq"), _binary("fcmp une", "icmp ne")

    def __neg__(self) -> Value:
        return self.kernel.pure(self.dtype, self.lanes, f"fneg {self}", self) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        k = self.kernel
        return k.intrinsic("fabs", self) if self.dtype.is_float else k.select(self < 0, -self, self)

    def as_parameter_of(self, k: Kernel) -> Value:
        return k.parameter(self.dtype, self.lanes)

    def cast(self, dtype: DType) -> Value:
        """LLVM's own conversion: integers wrap, and a float out of an integer's range is undefined."""
        old = self.dtype
        if dtype is old:
            return self
        assert not (old.is_narrow_float or dtype.is_narrow_float), "use `convert` for a narrow float"
        if old.is_float:
            to_float = "fpext" if dtype.bits > old.bits else "fptrunc"
            opcode = to_float if dtype.is_float else "fptosi" if dtype.is_signed else "fptoui"
        elif dtype.is_float:
            opcode = "sitofp" if old.is_signed else "uitofp"
        elif dtype.bits == old.bits:
            return self.bitcast(dtype)
        else:
            opcode = "trunc" if dtype.bits < old.bits else "sext" if old.is_signed else "zext"
        return self.kernel.pure(dtype, self.lanes, f"{opcode} {self} to {type_text(dtype, self.lanes)}", self)

    def bitcast(self, dtype: DType, lanes: int | None = None) -> Value:
        """The same bits as another type, and perhaps another number of lanes."""
        lanes = lanes or self.lanes
        if type_text(dtype, lanes) == self.type:
            return Value(self.scope, dtype, lanes, self.name)
        return self.kernel.pure(dtype, lanes, f"bitcast {self} to {type_text(dtype, lanes)}", self)

    def frozen(self) -> Value:
        """The same value, with how it was made hidden from LLVM."""
        return self.kernel.pure(self.dtype, self.lanes, f"freeze {self}", self)

    def spread(self, lanes: int) -> Value:
        """A scalar in every one of `lanes`; a vector as it is."""
        if self.lanes == lanes:
            return self
        assert self.lanes == 1, f"{self} cannot have {lanes} lanes"
        if not self.name.startswith("%"):
            return Value(self.scope, self.dtype, lanes, f"splat ({self})", self.constant)
        k, vector = self.kernel, type_text(self.dtype, lanes)
        first = k.pure(self.dtype, lanes, f"insertelement {vector} poison, {self}, i32 0", self)
        text = f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return k.pure(self.dtype, lanes, text, first)

    def lane(self, which: Value | int) -> Value:
        if self.lanes == 1:
            return self
        which = self.kernel.as_value(which, DType.S32)
        return self.kernel.pure(self.dtype, 1, f"extractelement {self}, {which}", self, which)

    def with_lane(self, which: Value | int, x: Value) -> Value:
        if self.lanes == 1:
            return x
        which = self.kernel.as_value(which, DType.S32)
        return self.kernel.pure(self.dtype, self.lanes, f"insertelement {self}, {x}, {which}", self, x, which)
