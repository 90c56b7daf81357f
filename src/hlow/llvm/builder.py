"""The IR builder: modules, functions and structured control flow, as LLVM text. In XLA: KernelSupportLibrary.

Python's `for` and `if` run while compiling; `with k.loop(...)` and `with k.when(...)` run in the kernel. Basic blocks
and phis stay in this file. Expressions, with their CSE and LICM, are in `values`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from hlow.indexing.rounding import power_above
from hlow.ir.dtypes import S64, DType
from hlow.llvm import shuffles
from hlow.llvm.target import Target
from hlow.llvm.values import ExpressionBuilder, Scope, Scoped, Value, type_text

COLD = "noinline optnone"  # the attributes of a function that is not worth optimising


class Passable(Protocol):
    """A value or a pointer, as an outlined kernel's argument."""

    def as_parameter_of(self, k: Kernel) -> Passable: ...


class Unit:
    """One LLVM module, as text. `incremental.IncrementalUnit` is one that compiles it as it goes."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.globals: dict[str, str] = {}  # by symbol: declarations, data and finished functions
        self.head = f'target triple = "{target.triple}"'
        self.stack_space = ", addrspace(5)" if target.triple.startswith("amdgcn") else ""

    def reserve(self, stem: str) -> str:
        """A new name, for a function that will be finished later."""
        name = f"{stem}{len(self.globals)}"
        self.globals[f"@{name}"] = ""
        return name

    def name_for(self, stem: str, key: Callable[[], object]) -> str:
        """A name for a function whose text depends on nothing but what the repr of `key()` says."""
        return self.reserve(stem)

    def named_by_text(self, name: str) -> str:
        """The name by which to call a finished function that has no such key."""
        return name

    def has_text(self, symbol: str) -> bool:
        return self.globals.get(symbol, "").startswith("define")

    def has_code(self, symbol: str) -> bool:
        """Whether a function can be called with no need to write it. To inline one takes its text."""
        return self.has_text(symbol)

    def place(self, symbol: str) -> None:
        """Say that a function with a name of either kind is to be called. Any other is copied beside its callers."""

    def table(self, data: bytes) -> str:
        """The symbol of a few constant bytes. They go into the text, so this is not for a program's constants."""
        symbol = f"@table.{hashlib.blake2b(data, digest_size=12).hexdigest()}"
        if symbol not in self.globals:
            escaped = "\\" + data.hex("\\") if data else ""
            self.globals[symbol] = f'{symbol} = private constant [{len(data)} x i8] c"{escaped}", align 16'
        return symbol

    def outline(self, name: str, define: Callable[[Kernel], None], attributes: str = "") -> str:
        """The symbol of an outlined kernel: a function that is the same in any program, such as a GEMM microkernel.

        Its name must say all that its text depends on, but for the target and the tuning.
        """
        if not self.has_code(f"@{name}"):
            k = Kernel(self, name)
            define(k)
            k.finish(attributes=f"noinline {attributes}")
        self.place(f"@{name}")
        return f"@{name}"

    def text(self) -> str:
        return "\n".join([self.head, *self.globals.values(), ""])


class Kernel(ExpressionBuilder):
    """One function. Declare its parameters in order, emit its body, then `finish` it."""

    def __init__(self, unit: Unit, name: str, *, index_type: DType = S64) -> None:
        super().__init__(unit.target, unit.globals, index_type)
        self.unit, self.name = unit, name
        self.stack_slots: list[str] = []
        self._else_lines: list[Any] = []

    def finish(self, *, prefix: str = "internal", returns: str = "void", attributes: str = "") -> None:
        """Add the function to its unit. One that returns something must have ended with `ret`."""
        lines = [f"define {prefix} {returns} @{self.name}({', '.join(self.parameters)}) nounwind {attributes} {{"]
        _flatten([self.stack_slots, self.root.lines, "ret void" if returns == "void" else "unreachable", "}"], lines)
        self.unit.globals[f"@{self.name}"] = "\n".join(lines)
        self.known.clear()  # its values refer to this function, so only the cycle collector would free them
        self.root.lines.clear()

    def call_outlined(self, name: str, emit: Callable[..., None], *arguments: Passable) -> None:
        """Call an outlined kernel whose body is `emit(kernel, *parameters)`."""
        symbol = self.unit.outline(name, lambda k: emit(k, *[x.as_parameter_of(k) for x in arguments]))
        self.do(self.call_text("void", symbol, *arguments))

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
        label = self.fresh("loop")
        less = "slt" if dtype.is_signed else "ult"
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
        addition = f"add {'nsw' if counter.dtype.is_signed else ''} {counter}, {step.name}"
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
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rarely else ""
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
    """A value that changes: an alloca, which LLVM's SROA promotes to a register."""

    def __init__(self, k: Kernel, initial: Value) -> None:
        self.k, self.dtype, self.lanes = k, initial.dtype, initial.lanes
        # From one block to the next, LLVM takes a long vector apart into scalars unless its lanes are a power of two.
        is_long = not k.target.is_gpu and self.lanes > k.target.lanes(self.dtype)
        self.slot = k.fresh()
        self.room = power_above(self.lanes) if is_long else self.lanes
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


class Variables:
    """Values that change together, such as a variadic reduction's accumulators. Scalars are splat to `lanes`."""

    def __init__(self, k: Kernel, initial: Iterable[Value], lanes: int = 1) -> None:
        self._each = [Variable(k, x.splat(max(lanes, x.lanes))) for x in initial]

    def get(self) -> list[Value]:
        return [variable.get() for variable in self._each]

    def set(self, values: Iterable[Value]) -> None:
        for variable, value in zip(self._each, values, strict=True):
            variable.set(value)


def kernel_of(x: Scoped) -> Kernel:
    """The function that a value belongs to, for emitting control flow there."""
    k = x.scope.kernel
    assert isinstance(k, Kernel)
    return k


def _flatten(tree: list[Any], lines: list[str]) -> None:
    for item in tree:
        if isinstance(item, str):
            lines.append(item)
        else:
            _flatten(item, lines)
