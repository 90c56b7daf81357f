"""Runtime functions: a small stand-in for C, in which the thread pool, the allocator and the entry points are written.

Each function is a Python one, `f(k: RuntimeFunction, *words)`, that emits it. Every argument and result is a 64-bit
word, addresses too, which is how the C calling convention passes integers and pointers alike. `address_of(f)` compiles
it, with whatever it calls, once for the life of the process.

The machine code is cached, so that a later process neither emits nor compiles it. So a function must emit the same text
in every process: whatever differs, it reads from a `Struct.singleton`, or refers to by a `Symbol` or `python_object`.
"""

from __future__ import annotations

import ctypes
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from hlow.ir.dtypes import PRED, S64, DType
from hlow.llvm import symbols
from hlow.llvm.builder import Kernel, Unit
from hlow.llvm.linker import Library, objects_of
from hlow.llvm.pointers import Pointer
from hlow.llvm.processors import host_target
from hlow.llvm.symbols import Symbol, function_name
from hlow.llvm.target import Target
from hlow.llvm.values import Value, type_text
from hlow.system import fingerprint, store

Word = Value | int
Function = Callable[..., Word | None]
WORD = 8
T = TypeVar("T")

_NAMELESS: dict[Function, int] = {}  # the addresses of the functions that have no `function_name`
_LIBRARIES: list[Library] = []


class RuntimeUnit(Unit):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.defined: dict[Function, str] = {}  # its runtime functions, and their symbols
        self.imports: dict[str, str] = {}  # the symbol for each name of an address
        self.holds_address = False  # one with no name, so that its code is of no use to another process


class RuntimeFunction(Kernel):
    unit: RuntimeUnit
    linkage = "dso_local"

    def constant(self, value: Any, dtype: DType, lanes: int = 1) -> Value:
        if isinstance(value, Symbol):
            return self._imported(value.name)
        self.unit.holds_address |= isinstance(value, int) and symbols.is_mapped(int(value))
        return super().constant(value, dtype, lanes)

    def python_object(self, thing: object) -> Value:
        """The address of a function or a class that is at the top level of its module."""
        return self._imported(symbols.object_name(thing))

    def constant_bytes(self, contents: bytes) -> Value:
        """The address of constant bytes."""
        return self.address_named(self.unit.table(contents))

    def string(self, text: str) -> Value:
        return self.constant_bytes(text.encode() + b"\0")

    def _imported(self, name: str) -> Value:
        symbol = self.unit.imports.setdefault(name, f"import.{len(self.unit.imports)}")
        self.unit.globals[f"@{symbol}"] = f"@{symbol} = external global [0 x i8]"
        return self.address_named(f"@{symbol}")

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
        if not _loaded(function):
            return self.symbol_of(function)
        name = function_name(function)
        return self._imported(name) if name else self.memory_at(_NAMELESS[function], 0)

    def symbol_of(self, function: Function) -> Value:
        """The address of a runtime function's copy in this unit."""
        return self.address_named(f"@{define(self.unit, function, type(self))}")

    def address_named(self, symbol: str) -> Value:
        return Value(self.root, S64, 1, f"ptrtoint (ptr {symbol} to i64)")

    def memory_at(self, address: int, nbytes: int) -> Value:
        """Memory of this process's that lasts for ever."""
        self.unit.holds_address |= not isinstance(address, Symbol)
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

    @contextmanager
    def spin_locked(self, holder: Any) -> Iterator[None]:
        """Hold the field `lock` of a struct."""
        with self.repeat() as leave_if:
            leave_if(self.compare_and_swap(holder.field_address("lock"), 0, 1))
            self.call("sched_yield")
        yield
        holder.lock = 0

    def stack(self, words: Word, align: int = 16) -> Value:
        """Memory that lasts until the function returns. Not for use in a loop."""
        if isinstance(words, int):
            name = Pointer.stack(self, words * WORD, align).name
        else:
            name = self.here(S64, 1, f"alloca i64, {words}, align {align}").name
        return self.here(S64, 1, f"ptrtoint ptr {name} to i64")


def define(unit: RuntimeUnit, function: Function, kind: type[RuntimeFunction] = RuntimeFunction) -> str:
    """Add a runtime function to a unit, unless it is there, and give its symbol."""
    defined = unit.defined
    if function not in defined:
        defined[function] = f"hlow_{function.__name__.strip('_<>')}_{len(defined)}"
        k = kind(unit, defined[function])
        parameters = [k.parameter(S64) for _ in range(len(inspect.signature(function).parameters) - 1)]
        result = function(k, *parameters)
        k.return_(0 if result is None else result)
        k.finish(prefix=k.linkage, returns="i64")
    return defined[function]


def addresses_of(*functions: Function, optimise: bool = False, apart: bool = False) -> list[int]:
    """Where these functions are. Those that are new are compiled together, which is quicker than one by one.

    With `apart`, the cache finds each by itself: another process may want it in other company.
    """
    # Two threads may both compile a function. That does no harm, since they keep no state of their own.
    if new := [function for function in dict.fromkeys(functions) if not _loaded(function)]:
        missed = {}
        for group in [(function,) for function in new] if apart else [tuple(new)]:
            if not all(map(_loaded, group)):
                key = _key_for(group, optimise)
                if not (key and (found := store.read(key)) and _link(found)):
                    missed[group] = key
        if missed:
            _compile(
                [function for group in missed for function in group], optimise, list(filter(None, missed.values()))
            )
    return list(map(_loaded, functions))


def _key_for(functions: tuple[Function, ...], optimise: bool) -> str:
    """Empty if they are not to be cached."""
    names = list(map(function_name, functions))
    return fingerprint.key_of("runtime", names, optimise, host_target().key) if all(names) and store.is_on() else ""


def address_of(function: Function) -> int:
    return addresses_of(function)[0]


def _loaded(function: Function) -> int:
    """Its address, or 0."""
    name = function_name(function)
    return symbols.ADDRESSES.get(name, 0) if name else _NAMELESS.get(function, 0)


def _compile(functions: list[Function], optimise: bool, keys: list[str]) -> None:
    unit = RuntimeUnit(host_target())
    for function in functions:
        define(unit, function)
    # Optimising takes five times as long, to save tens of nanoseconds a call.
    objects = objects_of(unit.text(), unit.target, optimise=optimise)
    exports = {symbol: function_name(function) for function, symbol in unit.defined.items()}
    entry = store.CacheEntry({"imports": unit.imports, "exports": exports}, objects)
    library = _link(entry)
    assert library
    _NAMELESS.update({f: library.address(symbol) for f, symbol in unit.defined.items() if not exports[symbol]})
    for key in () if unit.holds_address else keys:
        store.write(key, entry)


def _link(entry: store.CacheEntry) -> Library | None:
    """None if it calls a function that had been loaded when it was made, and that this process has not."""
    imports = {symbol: symbols.resolve(name) or 0 for name, symbol in entry.header["imports"].items()}
    if not all(imports.values()):
        return None
    library = Library(map(bytes, entry.parts), entry.header["exports"], imports)
    _LIBRARIES.append(library)
    for symbol, name in entry.header["exports"].items():
        if name:
            symbols.ADDRESSES.setdefault(name, library.address(symbol))
    return library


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
