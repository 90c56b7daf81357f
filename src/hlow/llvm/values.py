"""Emitted scalars and vectors, and the builder of their expressions. In LLVM: Value and IRBuilder.

Two optimisations happen as the text is written, in `ExpressionBuilder.pure`. Value numbering writes each pure
expression once, which is common subexpression elimination (CSE). Loop-invariant code motion (LICM) writes it in the
outermost loop that knows its operands.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np

from hlow.ir.dtypes import F32, F64, PRED, DType
from hlow.llvm.target import Target

# Narrow floats are held as their bits: only `convert` knows what those mean.
SCALAR_TYPES = {
    dtype: {F32: "float", F64: "double"}.get(dtype, f"i{8 * dtype.itemsize if dtype.is_float else dtype.bits}")
    for dtype in DType
}
# Every target selects these for f32, f64 and integers, at worst by a call to libm.
INTRINSICS = frozenset(
    {"fabs", "copysign", "sqrt", "fma", "floor", "ceil", "trunc", "roundeven", "maximum", "minimum"}
    | {"ctpop", "ctlz", "cttz", "fshl", "fshr", "smin", "smax", "umin", "umax", "bitreverse"}
)


@functools.cache
def type_text(dtype: DType, lanes: int = 1) -> str:
    return SCALAR_TYPES[dtype] if lanes == 1 else f"<{lanes} x {SCALAR_TYPES[dtype]}>"


@functools.cache
def mangled(dtype: DType, lanes: int = 1) -> str:
    """A type, as an intrinsic's name spells it."""
    scalar = f"f{dtype.bits}" if dtype.is_float and not dtype.is_narrow_float else type_text(dtype)
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def literal(dtype: DType, value: Any) -> str:
    """LLVM's spelling of a scalar. An integer wraps, and a float is rounded to the type."""
    if dtype is PRED:
        return "true" if value else "false"
    if not dtype.is_float:
        half = 1 << (dtype.bits - 1)
        return str((int(value) + half) % (2 * half) - half)
    if isinstance(value, np.ndarray):
        value = value[()]
    return _float_literal(dtype, value, math.copysign(1, value))


@functools.lru_cache(maxsize=4096, typed=True)
def _float_literal(dtype: DType, value: Any, _sign: float) -> str:
    """The sign tells the zeros apart, which are equal as keys."""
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

    def __init__(self, kernel: ExpressionBuilder, parent: Scope | None, *, is_branch: bool) -> None:
        self.kernel, self.parent = kernel, parent
        self.depth: int = parent.depth + 1 if parent else 0
        # LICM hoists work out of loops but not out of branches: a branch is there to skip it.
        self.floor: Scope = self if is_branch or parent is None else parent.floor
        self.lines: list[Any] = []  # text, and lists of it
        self.is_open = True


class Scoped(Protocol):
    """A value or a pointer; its `str` is an operand's text."""

    scope: Scope


def _binary(floats: str, signed: str, unsigned: str = "", *, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Value | float) -> Value:
        x, y = self, other if isinstance(other, Value) else self.kernel.constant(other, self.dtype, self.lanes)
        if x.type != y.type or x.dtype is not y.dtype:
            x, y = self.kernel.unify(x, y)
        x, y = (y, x) if reflected else (x, y)
        assert not x.dtype.is_narrow_float, "convert a narrow float to f32 first"
        integers = signed if x.dtype.is_signed else unsigned or signed
        opcode = floats if x.dtype.is_float else integers
        assert opcode, f"not an operation on {x.dtype}"
        result = PRED if "cmp" in opcode else x.dtype
        return self.kernel.pure(result, x.lanes, f"{opcode} {x.type} {x.name}, {y.name}", x, y)

    return method


class Value:
    """An emitted scalar or vector. It keeps its dtype because LLVM's integers have no sign.

    Operators are LLVM's instructions, undefined cases and all (`//` and `%` round toward zero); HLO's are in
    `elementwise`. A Python number takes the other operand's type, and a scalar is splat across the other's lanes.
    """

    __slots__ = ("constant", "dtype", "kernel", "lanes", "name", "scope", "type")
    __array_ufunc__ = None

    def __init__(self, scope: Scope, dtype: DType, lanes: int, name: str, constant: Any = None) -> None:
        self.scope = scope  # the outermost in which it is known
        self.kernel = scope.kernel
        self.dtype, self.lanes, self.name = dtype, lanes, name
        self.type = type_text(dtype, lanes)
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

    def as_parameter_of(self, k: ExpressionBuilder) -> Value:
        return k.parameter(self.dtype, self.lanes)

    def cast(self, dtype: DType) -> Value:
        """LLVM's own conversion: integers wrap, and a float out of an integer's range is undefined."""
        old = self.dtype
        if dtype is old:
            return self
        assert not (old.is_narrow_float or dtype.is_narrow_float), "use `convert` for a narrow float"
        if old.is_float and dtype.is_float:
            opcode = "fpext" if dtype.bits > old.bits else "fptrunc"
        elif old.is_float:
            opcode = "fptosi" if dtype.is_signed else "fptoui"
        elif dtype.is_float:
            opcode = "sitofp" if old.is_signed else "uitofp"
        elif dtype.bits == old.bits:
            return self.bitcast(dtype)
        elif dtype.bits < old.bits:
            opcode = "trunc"
        else:
            opcode = "sext" if old.is_signed else "zext"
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

    def splat(self, lanes: int) -> Value:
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


class ExpressionBuilder:
    """The half of a function's builder that writes straight-line code. `builder.Kernel` adds control flow."""

    def __init__(self, target: Target, symbols: dict[str, str], index_type: DType) -> None:
        self.target, self.index_type = target, index_type
        self.globals = symbols  # the module's
        self.root = self.scope = Scope(self, None, is_branch=True)
        self.parameters: list[str] = []
        self.known: dict[Hashable, Value] = {}  # the value numbering table, mostly by an expression's text
        self.names = 0

    def fresh(self, stem: str = "%v") -> str:
        self.names += 1
        return f"{stem}{self.names}"

    def parameter(self, dtype: DType, lanes: int = 1) -> Value:
        value = Value(self.root, dtype, lanes, self.fresh())
        self.parameters.append(str(value))
        return value

    def constant(self, value: Any, dtype: DType, lanes: int = 1) -> Value:
        scalar = Value(self.root, dtype, 1, literal(dtype, value), value)
        return scalar if lanes == 1 else scalar.splat(lanes)

    def vector(self, values: Iterable[Any], dtype: DType) -> Value:
        """A constant with a number for each lane."""
        numbers, scalar = list(values), SCALAR_TYPES[dtype]
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        return Value(
            self.root, dtype, len(numbers), f"<{', '.join([f'{scalar} {literal(dtype, x)}' for x in numbers])}>"
        )

    def poison(self, dtype: DType, lanes: int = 1) -> Value:
        return Value(self.root, dtype, lanes, "poison")

    def as_value(self, value: Value | float, dtype: DType) -> Value:
        return value if isinstance(value, Value) else self.constant(value, dtype)

    def unify(self, *values: Value | float) -> list[Value]:
        """The values, as one type with one number of lanes. At least one must be emitted."""
        dtype, lanes = None, 1
        for x in values:
            if isinstance(x, Value):
                assert dtype is None or x.dtype is dtype, f"{dtype} and {x.dtype} are mixed"
                dtype, lanes = x.dtype, max(lanes, x.lanes)
        assert dtype is not None
        return [x.splat(lanes) if isinstance(x, Value) else self.constant(x, dtype, lanes) for x in values]

    def home(self, *operands: Scoped) -> Scope:
        """The outermost scope to which work on these may be hoisted."""
        scope = self.scope.floor
        for x in operands:
            assert x.scope.is_open, f"{x} is used outside its loop or branch"
            if x.scope.depth > scope.depth:
                scope = x.scope
        return scope

    def pure(self, dtype: DType, lanes: int, expression: str, *operands: Scoped) -> Value:
        """Name an expression that depends only on its operands; asking again gives the same value (CSE)."""
        value = self.known.get(expression)
        if value is None or not value.scope.is_open:
            self.names += 1
            value = self.known[expression] = Value(self.home(*operands), dtype, lanes, f"%v{self.names}")
            value.scope.lines.append(f"{value.name} = {expression}")
        return value if value.dtype is dtype else Value(value.scope, dtype, lanes, value.name)

    def here(self, dtype: DType, lanes: int, expression: str) -> Value:
        """Name an expression that must run at this point, such as a load or a call."""
        value = Value(self.scope, dtype, lanes, self.fresh())
        self.scope.lines.append(f"{value.name} = {expression}")
        return value

    def do(self, instruction: str) -> None:
        self.scope.lines.append(instruction)

    def call_text(self, returns: str, symbol: str, *arguments: object) -> str:
        """A call's text. The function is declared from its arguments' types, unless the module has it."""
        operands = [str(x) for x in arguments]
        if symbol not in self.globals:
            types = ", ".join(
                getattr(x, "type", None) or text.rsplit(" ", 1)[0] for x, text in zip(arguments, operands)
            )
            self.globals[symbol] = f"declare {returns} {symbol}({types})"
        return f"call {returns} {symbol}({', '.join(operands)})"

    def intrinsic(self, name: str, *operands: Value | float, flags: Sequence[str] = ()) -> Value:
        """An LLVM intrinsic whose operands and result are alike. LLVM aborts on one that the target lacks."""
        assert name in INTRINSICS, name
        values = self.unify(*operands)
        x = values[0]
        text = self.call_text(x.type, f"@llvm.{name}.{mangled(x.dtype, x.lanes)}", *values, *flags)
        return self.pure(x.dtype, x.lanes, text, *values)

    def select(self, which: Value, x: Value | float, y: Value | float) -> Value:
        x, y = self.unify(x, y)
        if which.constant is not None:
            return x if which.constant else y
        lanes = max(which.lanes, x.lanes)
        x, y = x.splat(lanes), y.splat(lanes)
        return self.pure(x.dtype, lanes, f"select {which}, {x}, {y}", which, x, y)

    def min(self, x: Value | float, y: Value | float) -> Value:
        """`x if x < y else y`: one instruction, and `y` if either is NaN."""
        x, y = self.unify(x, y)
        return self.select(x < y, x, y)

    def max(self, x: Value | float, y: Value | float) -> Value:
        """`x if x > y else y`."""
        x, y = self.unify(x, y)
        return self.select(x > y, x, y)

    def multiply_add(self, x: Value | float, y: Value | float, z: Value | float) -> Value:
        """`x * y + z`, rounded once if the target has an instruction for that."""
        x, y, z = self.unify(x, y, z)
        return self.intrinsic("fma", x, y, z) if x.dtype.is_float and self.target.has_fma else x * y + z

    def any(self, mask: Value) -> Value:
        if mask.lanes == 1:
            return mask
        return self.pure(PRED, 1, self.call_text("i1", f"@llvm.vector.reduce.or.v{mask.lanes}i1", mask), mask)
