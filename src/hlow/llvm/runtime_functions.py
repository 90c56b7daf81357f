"""Runtime functions: a small stand-in for C, in which the thread pool, the allocator and the entry points are written.

Each function is a Python one, `f(k: RuntimeFunction, *words)`, that emits it. Every argument and result is a 64-bit
word, addresses too, which is how the C calling convention passes integers and pointers alike. `address_of(f)` compiles
it, with whatever it calls, once for the life of the process.
"""

from __future__ import annotations

import ctypes
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from hlow.ir.dtypes import PRED, S64, DType
from hlow.llvm.builder import Kernel, Unit
from hlow.llvm.linker import Library, link
from hlow.llvm.pointers import Pointer
from hlow.llvm.processors import host_target
from hlow.llvm.values import Value, type_text

Word = Value | int
Function = Callable[..., Word | None]
WORD = 8
T = TypeVar("T")

_ADDRESSES: dict[Function, int] = {}
_LIBRARIES: list[Library] = []


class RuntimeFunction(Kernel):
    linkage = "dso_local"

    def __init__(self, unit: Unit, name: str, defined: dict[Function, str]) -> None:
        super().__init__(unit, name)
        self.defined = defined  # the runtime functions in this unit, and their symbols

    def word(self, x: Word) -> Value:
        return self.as_value(x, S64).cast(S64)

    def call(self, callee: Function | Value | str, *arguments: Word, returns: DType = S64) -> Value:
        """Call a runtime function, an address, or the C function of this name. It must not be variadic."""
        words = [self.word(x) for x in arguments]
        if isinstance(callee, str):
            text = self.call_text(type_text(returns), f"@{callee}", *words)
        else:
            address = callee if isinstance(callee, Value) else self.address_of(callee)
            text = f"call {type_text(returns)} {self.pointer(address).name}({', '.join(map(str, words))})"
        return self.here(returns, 1, text).cast(S64)

    def address_of(self, function: Function) -> Value:
        if function in _ADDRESSES:
            return self.word(_ADDRESSES[function])
        return self.symbol_of(function)

    def symbol_of(self, function: Function) -> Value:
        """The address of a runtime function's copy in this unit."""
        return self.address_named(f"@{define(self.unit, function, self.defined, type(self))}")

    def address_named(self, symbol: str) -> Value:
        return Value(self.root, S64, 1, f"ptrtoint (ptr {symbol} to i64)")

    def memory_at(self, address: int, nbytes: int) -> Value:
        """Memory of this process's that lasts for ever."""
        return self.word(address)

    def return_(self, result: Word) -> None:
        self.ret(self.word(result))

    def return_if(self, condition: Value, result: Word) -> None:
        with self.when(condition):
            self.return_(result)

    def choose(self, which: Value, x: Word, y: Word) -> Value:
        return self.select(which, self.word(x), self.word(y))

    # Memory.

    def pointer(self, address: Word) -> Pointer:
        address = self.word(address)
        pointer = self.pure(S64, 1, f"inttoptr {address} to ptr", address)
        return Pointer(pointer.scope, pointer.name)

    def load(self, address: Word, dtype: DType = S64, *, atomic: bool = False) -> Value:
        if atomic:
            return self.here(S64, 1, f"load atomic i64, {self.pointer(address)} seq_cst, align 8")
        return self.pointer(address).load(dtype).cast(S64)

    def store(self, address: Word, value: Word, dtype: DType = S64, *, atomic: bool = False) -> None:
        if atomic:
            self.do(f"store atomic {self.word(value)}, {self.pointer(address)} seq_cst, align 8")
        else:
            self.pointer(address).store(self.word(value).cast(dtype))

    def atomic_rmw(self, operation: str, address: Word, value: Word) -> Value:
        """Atomically `add`, `sub`, `and`, `or` or `xchg` a word, and give what it was."""
        return self.here(S64, 1, f"atomicrmw {operation} {self.pointer(address)}, {self.word(value)} seq_cst")

    def compare_and_swap(self, address: Word, old: Word, new: Word) -> Value:
        """Atomically store `new` if the word is `old`, and tell whether it was."""
        pair = self.here(S64, 1, f"cmpxchg {self.pointer(address)}, {self.word(old)}, {self.word(new)} seq_cst seq_cst")
        return self.here(PRED, 1, f"extractvalue {{i64, i1}} {pair.name}, 1")

    def stack(self, words: Word, align: int = 16) -> Value:
        """Memory that lasts until the function returns. Not for use in a loop."""
        if isinstance(words, int):
            name = Pointer.stack(self, words * WORD, align).name
        else:
            name = self.here(S64, 1, f"alloca i64, {words}, align {align}").name
        return self.here(S64, 1, f"ptrtoint ptr {name} to i64")


def define(
    unit: Unit, function: Function, defined: dict[Function, str], kind: type[RuntimeFunction] = RuntimeFunction
) -> str:
    """Add a runtime function to a unit, unless it is there, and give its symbol."""
    if function not in defined:
        defined[function] = f"hlow_{function.__name__.strip('_<>')}_{len(defined)}"
        k = kind(unit, defined[function], defined)
        parameters = [k.parameter(S64) for _ in range(len(inspect.signature(function).parameters) - 1)]
        result = function(k, *parameters)
        k.return_(0 if result is None else result)
        k.finish(prefix=k.linkage, returns="i64")
    return defined[function]


def addresses_of(*functions: Function, optimise: bool = False) -> list[int]:
    """Where these functions are. Those that are new are compiled together, which is quicker than one by one."""
    # Two threads may both compile a function. That does no harm, since they keep no state of their own.
    if new := [function for function in functions if function not in _ADDRESSES]:
        _compile(new, optimise)
    return [_ADDRESSES[function] for function in functions]


def address_of(function: Function) -> int:
    return addresses_of(function)[0]


def _compile(functions: list[Function], optimise: bool) -> None:
    unit = Unit(host_target())
    defined: dict[Function, str] = {}
    for function in functions:
        define(unit, function, defined)
    # Optimising takes five times as long, to save tens of nanoseconds a call.
    library = link(unit.text(), unit.target, defined.values(), optimise=optimise)
    _LIBRARIES.append(library)
    _ADDRESSES.update({function: library.address(symbol) for function, symbol in defined.items()})


def immortal(thing: T) -> T:
    """Keep an object even while Python shuts down, when native code may still be running."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


def c_string(text: str) -> int:
    """The address of text that lasts for ever."""
    return ctypes.addressof(immortal(ctypes.create_string_buffer(text.encode())))


def address_in(array: Any) -> int:
    """Where a NumPy array's elements are."""
    return int(array.__array_interface__["data"][0])
