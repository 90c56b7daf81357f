"""Functions under construction. Blocks, phis and LLVM's spelling stay in this thin layer, which writes text.

Python's `for` and `if` run while compiling; `with k.loop(...)` and `with k.when(...)` run in the kernel.
A pure expression is written once, in the outermost loop that knows its operands.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from hlow.indexing.rounding import power_above
from hlow.ir.dtypes import PRED, S64, DType
from hlow.llvm import shuffles
from hlow.llvm.target import Target
from hlow.llvm.values import Scope, Value, literal, type_text

OUTLINED = '"subroutine"'  # an attribute that LLVM ignores
COLD = "noinline optnone"  # the attributes of a function that is not worth optimising
MOST_OUTLINED = 512  # that a process keeps
_OUTLINED: dict[tuple[str, Target], dict[str, str]] = {}  # the text of each, and of all that it refers to


class Scoped(Protocol):
    """A value or a pointer; its `str` is an operand's text."""

    scope: Scope


class Parameter(Protocol):
    def as_parameter_of(self, k: Kernel) -> Parameter: ...


class Unit:
    """One LLVM module."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.globals: dict[str, str] = {}  # by symbol: declarations, data and finished functions
        self.stack_space = ", addrspace(5)" if target.triple.startswith("amdgcn") else ""

    def reserve(self, stem: str) -> str:
        """A new name, for a function that will be finished later."""
        name = f"{stem}{len(self.globals)}"
        self.globals[f"@{name}"] = ""
        return name

    def table(self, data: bytes) -> str:
        """The symbol of a few constant bytes. They go into the text, so this is not for a program's constants."""
        symbol = f"@table.{hashlib.blake2b(data, digest_size=12).hexdigest()}"
        if symbol not in self.globals:
            escaped = "\\" * bool(data) + data.hex("\\")
            self.globals[symbol] = f'{symbol} = private constant [{len(data)} x i8] c"{escaped}", align 16'
        return symbol

    def outline(self, name: str, define: Callable[[Kernel], None], attributes: str = "") -> str:
        """The symbol of a function that is the same in any program, such as a GEMM's inner loop.

        Its name must say all that its text depends on, but for the target. Those whose names are alike up to a `$`
        are compiled together, which is quicker if they are always used together.
        """
        if f"@{name}" not in self.globals:
            if (written := _OUTLINED.get((name, self.target))) is None:
                k = Kernel(Unit(self.target), name)
                define(k)
                k.finish(attributes=f"noinline {attributes} {OUTLINED}")
                written = k.unit.globals
                if len(_OUTLINED) < MOST_OUTLINED:
                    _OUTLINED[name, self.target] = written
            self.globals.update(written)
        return f"@{name}"

    def text(self) -> str:
        return "\n".join([f'target triple = "{self.target.triple}"', *self.globals.values(), ""])


class Kernel:
    """One function. Declare its parameters in order, emit its body, then `finish` it."""

    def __init__(self, unit: Unit, name: str, *, index_type: DType = S64) -> None:
        self.unit, self.target, self.name = unit, unit.target, name
        self.index_type = index_type
        self.root = self.scope = Scope(self, None, is_branch=True)
        self.parameters: list[str] = []
        self.stack_slots: list[str] = []
        self.known: dict[str, Value] = {}
        self.names = 0
        self._else_lines: list[Any] = []

    def finish(self, *, prefix: str = "internal", returns: str = "void", attributes: str = "") -> None:
        """Add the function to its unit. One that returns something must have ended with `ret`."""
        lines = [f"define {prefix} {returns} @{self.name}({', '.join(self.parameters)}) nounwind {attributes} {{"]
        _flatten([self.stack_slots, self.root.lines, "ret void" if returns == "void" else "unreachable", "}"], lines)
        self.unit.globals[f"@{self.name}"] = "\n".join(lines)

    # Values.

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
        scalars = [self.constant(value, dtype) for value in values]
        if len(scalars) == 1:
            return scalars[0]
        return Value(self.root, dtype, len(scalars), f"<{', '.join(map(str, scalars))}>")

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
        return [self.as_value(x, dtype).splat(lanes) for x in values]

    def home(self, *operands: Scoped) -> Scope:
        """The outermost scope where work on these may go."""
        scope = self.scope.floor
        for x in operands:
            assert x.scope.is_open, f"{x} is used outside its loop or branch"
            if x.scope.depth > scope.depth:
                scope = x.scope
        return scope

    def pure(self, dtype: DType, lanes: int, expression: str, *operands: Scoped) -> Value:
        """Name an expression that depends only on its operands; asking again gives the same value."""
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
        """A call's text. The function is declared from its arguments' types, unless the unit has it."""
        operands = [str(x) for x in arguments]
        if symbol not in self.unit.globals:
            types = ", ".join(
                getattr(x, "type", None) or text.rsplit(" ", 1)[0] for x, text in zip(arguments, operands)
            )
            self.unit.globals[symbol] = f"declare {returns} {symbol}({types})"
        return f"call {returns} {symbol}({', '.join(operands)})"

    def call_outlined(self, name: str, emit: Callable[..., None], *arguments: Parameter) -> None:
        """Call a subroutine whose body is `emit(kernel, *parameters)`."""
        symbol = self.unit.outline(name, lambda k: emit(k, *[x.as_parameter_of(k) for x in arguments]))
        self.do(self.call_text("void", symbol, *arguments))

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

    # Control flow.

    @contextmanager
    def _nested(self, *, is_branch: bool) -> Iterator[Scope]:
        parent = self.scope
        scope = self.scope = Scope(self, parent, is_branch=is_branch)
        yield scope
        scope.is_open = False
        self.scope = parent

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """Count from `start` up to, but not including, `stop`."""
        dtype = next((x.dtype for x in (start, stop, step) if isinstance(x, Value)), self.index_type)
        first, last, stride = (self.as_value(x, dtype) for x in (start, stop, step))
        runs = isinstance(start, int) and isinstance(stop, int) and start < stop
        enters = "i1 true" if runs else first < last
        label, less = self.fresh("loop"), "slt" if dtype.is_signed else "ult"
        with self._nested(is_branch=False) as body:
            i = Value(body, dtype, 1, f"%{label}.i")
            yield i
        self.scope.lines += [
            f"br label %{label}.before\n{label}.before:",
            f"br label %{label}" if runs else f"br {enters}, label %{label}, label %{label}.end",
            f"{label}:\n{i.name} = phi {i.type} [{first.name}, %{label}.before], [%{label}.next, %{label}.latch]",
            body.lines,
            f"br label %{label}.latch\n{label}.latch:",
            *self._advance(i, stride, f"%{label}.next"),
            f"%{label}.more = icmp {less} {i.type} %{label}.next, {last.name}",
            f"br i1 %{label}.more, label %{label}, label %{label}.end\n{label}.end:",
        ]

    def _advance(self, counter: Value, step: Value, name: str) -> list[str]:
        addition = f"add {'nsw' * counter.dtype.is_signed} {counter}, {step.name}"
        if self.target.is_gpu:
            return [f"{name} = {addition}"]
        # The freeze hides the counter from LLVM's strength reduction, which takes a fifth of a compile and finds
        # nothing to do: addresses are already summed loop by loop.
        return [f"{name}.sum = {addition}", f"{name} = freeze {counter.type} {name}.sum"]

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """Loop until the function that this gives is called with a true value."""
        label = self.fresh("repeat")

        def leave_if(condition: Value) -> None:
            stay = self.fresh("stay")
            self.do(f"br {condition}, label %{label}.end, label %{stay}\n{stay}:")

        with self._nested(is_branch=False) as body:
            yield leave_if
        self.scope.lines += [f"br label %{label}\n{label}:", body.lines, f"br label %{label}\n{label}.end:"]

    @contextmanager
    def when(self, condition: Value, *, rarely: bool = False) -> Iterator[None]:
        assert condition.lanes == 1, "branch on `k.any(mask)`, or select"
        label = self.fresh("when")
        with self._nested(is_branch=True) as body:
            yield
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' * rarely
        self._else_lines = []
        self.scope.lines += [
            f"br {condition}, label %{label}, label %{label}.else{weights}\n{label}:",
            body.lines,
            f"br label %{label}.end\n{label}.else:",
            self._else_lines,
            f"br label %{label}.end\n{label}.end:",
        ]

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other arm of the `when` that has just ended."""
        lines = self._else_lines
        assert self.scope.lines[-2] is lines, "nothing may be emitted between `when` and `otherwise`"
        with self._nested(is_branch=True) as body:
            yield
        lines.append(body.lines)

    def ret(self, value: object = "void") -> None:
        self.do(f"ret {value}\n{self.fresh('unreached')}:")

    @contextmanager
    def hoisted(self, scope: Scope) -> Iterator[None]:
        """Emit in an enclosing scope, ahead of the loops that are open inside it."""
        inner, hidden = self.scope, []
        while self.scope is not scope:
            hidden.append(self.scope)
            assert self.scope.parent is not None
            self.scope.is_open, self.scope = False, self.scope.parent
        yield
        for each in hidden:
            each.is_open = True
        self.scope = inner

    def variable(self, initial: Value) -> Variable:
        return Variable(self, initial)


class Variable:
    """A value that changes. LLVM keeps it in a register."""

    def __init__(self, k: Kernel, initial: Value) -> None:
        self.k, self.dtype, self.lanes = k, initial.dtype, initial.lanes
        # From one block to the next, LLVM takes a long vector apart into scalars unless its lanes are a power of two.
        is_long = not k.target.is_gpu and self.lanes > k.target.lanes(self.dtype)
        self.slot, self.room = k.fresh(), power_above(self.lanes) if is_long else self.lanes
        k.stack_slots.append(f"{self.slot} = alloca {type_text(self.dtype, self.room)}{k.unit.stack_space}")
        self.set(initial)

    def get(self) -> Value:
        whole = self.k.here(self.dtype, self.room, f"load {type_text(self.dtype, self.room)}, {self._address}")
        return shuffles.part(whole, 0, self.lanes)

    def set(self, value: Value | float) -> None:
        whole = shuffles.widened(self.k.as_value(value, self.dtype).splat(self.lanes), self.room)
        self.k.do(f"store {whole}, {self._address}")

    @property
    def _address(self) -> str:
        return f"ptr{self.k.unit.stack_space.lstrip(',')} {self.slot}"


# Every target selects these for f32, f64 and integers, at worst by a call to libm.
INTRINSICS = frozenset(
    {"fabs", "copysign", "sqrt", "fma", "floor", "ceil", "trunc", "roundeven", "maximum", "minimum"}
    | {"ctpop", "ctlz", "cttz", "fshl", "fshr", "smin", "smax", "umin", "umax", "bitreverse"}
)


def mangled(dtype: DType, lanes: int = 1) -> str:
    """A type, as an intrinsic's name spells it."""
    scalar = f"f{dtype.bits}" if dtype.is_float and not dtype.is_narrow_float else type_text(dtype)
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def _flatten(tree: list[Any], lines: list[str]) -> None:
    for item in tree:
        if isinstance(item, str):
            lines.append(item)
        else:
            _flatten(item, lines)
