"""A program with a runtime of its own: its constants, the thread pool, and the functions that the header declares."""

from __future__ import annotations

import re
from contextlib import nullcontext
from dataclasses import dataclass

from hlow.backends.cpu.runtime.abi import CpuProgram, RunStatus, Slot
from hlow.backends.cpu.runtime.blas_threads import BLAS, CONTROLS, forget_users, use_blas
from hlow.backends.cpu.runtime.context import ProgramSettings, set_flushing
from hlow.backends.cpu.runtime.thread_pool import POOL, parallel_for, running
from hlow.buffers.alignment import ALIGNMENT, aligned
from hlow.ir.digests import bytes_of
from hlow.ir.dtypes import S32, S64
from hlow.ir.host_calls import INITIAL_RNG_STATE
from hlow.llvm.builder import Kernel
from hlow.llvm.runtime_functions import WORD, Function, RuntimeFunction, RuntimeUnit, Word
from hlow.llvm.structs import CACHE_LINE, Field, Struct
from hlow.llvm.target import Target
from hlow.llvm.values import Value
from hlow.tools.export.features import attributes, has_features
from hlow.tools.export.ownership import BLANK_CHECKSUM

UNSUPPORTED_PROCESSOR = 4  # a status that only an exported program gives

_CPU_SET_BYTES = 128
_DECLARED = re.compile(r"^declare [^@]*(@[\w.]+)", re.MULTILINE)
_DEFINED = re.compile(r"^define [^@]*@([\w.$]+)\(.*?\) nounwind", re.MULTILINE)


class _State(Struct):
    threads = Field(atomic=True)  # 0 until they are set or counted
    watches_forks = Field(atomic=True)
    is_supported = Field(atomic=True)  # 0 until the processor has passed the check
    cancel = Field(S32)  # always 0


_STATE = _State.forever()


class _Portable(RuntimeFunction):
    """Its code holds none of this process's addresses."""

    linkage = "internal"

    def address_of(self, function: Function) -> Value:
        return self.symbol_of(function)

    def memory_at(self, address: int, nbytes: int) -> Value:
        symbol = {POOL.address: "@pool", BLAS.address: "@blas", _STATE.address: "@state"}[address]
        self.unit.globals[symbol] = f"{symbol} = internal global [{nbytes} x i8] zeroinitializer, align {CACHE_LINE}"
        return self.address_named(symbol)

    def data(self, symbol: str, definition: str) -> Value:
        self.unit.globals[symbol] = f"{symbol} = internal {definition}, align {ALIGNMENT}"
        return self.address_named(symbol)

    def table(self, symbol: str, entries: list[str]) -> Value:
        return self.data(symbol, f"constant [{len(entries)} x ptr] [{', '.join(f'ptr {x}' for x in entries)}]")


@dataclass(frozen=True)
class Standalone:
    name: str
    program: CpuProgram
    target: Target
    most_threads: int
    flushes: bool

    @property
    def scratch_bytes(self) -> int:
        """With room to align it."""
        return ALIGNMENT + aligned(self.program.scratch_bytes) + self.most_threads * aligned(self.program.local_bytes)

    @property
    def libraries(self) -> list[str]:
        wanted = {name.partition(".")[0] for name in self.program.imports}
        return [*(f"-l{name}" for name in sorted(wanted, reverse=True)), "-lm", "-lpthread"]

    def text(self) -> str:
        unit = RuntimeUnit(self.target)
        head, _, body = self.program.text.partition("\n")
        # What the program declares must not be declared again.
        unit.globals = dict.fromkeys(_DECLARED.findall(body), "")
        self._run(_Portable(unit, "start"))
        self._check_and_run(_Portable(unit, f"{self.name}_run"))
        self._set_threads(_Portable(unit, f"{self.name}_set_threads"))
        body = body.replace("define  i32 @run(", "define internal i32 @run(")
        text = _DEFINED.sub(self._with_attributes, "\n".join([head, body, *unit.globals.values()]))
        return f'{text}\n!llvm.ident = !{{!0}}\n!0 = !{{!"{BLANK_CHECKSUM}"}}\n'

    def _with_attributes(self, definition: re.Match[str]) -> str:
        """The functions that the header declares must run on any processor."""
        is_public = definition[1] in (f"{self.name}_run", f"{self.name}_set_threads")
        return f"{definition[0]} {attributes(self.target, frozenset() if is_public else self.target.features)}"

    def _check_and_run(self, k: _Portable) -> None:
        arguments, state = [k.parameter(S64) for _ in range(3)], _STATE.seen_by(k)
        if self.target.features:
            with k.when(state.is_supported.eq(0)):  # in a virtual machine, CPUID takes microseconds
                with k.when(~has_features(k, self.target.features)):
                    k.ret(k.constant(UNSUPPORTED_PROCESSOR, S32))
                state.is_supported = 1
        k.ret(k.call(k.address_named("@start"), *arguments, returns=S32).cast(S32))
        k.finish(prefix="", returns="i32")

    def _run(self, k: _Portable) -> None:
        program = self.program
        inputs, outputs, given = (k.parameter(S64) for _ in range(3))
        scratch = (given + (ALIGNMENT - 1)) & -ALIGNMENT
        settings = ProgramSettings(k.stack(ProgramSettings.nbytes // WORD))
        settings.fill(local_bytes=aligned(program.local_bytes), flushes=int(self.flushes))
        slots: dict[Slot, Word] = {
            Slot.LOCAL: scratch + aligned(program.scratch_bytes),
            Slot.CONSTANTS: k.table("@constants", _constants(k, program)),
            Slot.IMPORTS: k.table("@imports", [_imported(k, name) for name in program.imports]),
            Slot.CALL_HOST: k.address_of(_fail),
            Slot.CANCEL: _STATE.seen_by(k).field_address("cancel"),
            Slot.RANDOM_STATE: k.data("@random", f"global i128 {INITIAL_RNG_STATE}"),
            Slot.PROGRAM: settings.address,
            Slot.WHILE_WAITING: 0,
        }
        has_threads = program.is_parallel or bool(program.imports)
        if has_threads:
            threads = k.min(k.call(_threads), self.most_threads)
            settings.fill(threads=threads, processors=threads, blas_threads=threads, is_brief=0)
            slots[Slot.PARALLEL_FOR] = k.address_of(parallel_for)
        if program.imports:
            _prepare_blas(k)
            slots[Slot.USE_BLAS] = k.address_of(use_blas)
        for slot, word in slots.items():
            k.store(settings.context + slot * WORD, word)
        before = k.call(set_flushing, int(self.flushes))
        with running(k, settings) if has_threads else nullcontext():
            status = k.call(k.address_named("@run"), settings.context, inputs, outputs, scratch, returns=S32)
        k.call(set_flushing, before)
        k.ret(status.cast(S32))
        k.finish(returns="i32", attributes="noinline")

    def _set_threads(self, k: _Portable) -> None:
        _STATE.seen_by(k).threads = k.max(k.parameter(S32), 0)
        k.finish(prefix="")


def _threads(k: RuntimeFunction) -> Value:
    state = _STATE.seen_by(k)
    with k.when(state.watches_forks.eq(0)), k.when(k.compare_and_swap(state.field_address("watches_forks"), 0, 1)):
        k.call("pthread_atfork", 0, 0, k.address_of(_forget_workers))
    with k.when(state.threads.eq(0)):
        allowed = k.stack(_CPU_SET_BYTES // WORD)
        k.call("memset", allowed, 0xFF, _CPU_SET_BYTES)  # it stays so if there are more processors than bits
        k.call("sched_getaffinity", 0, _CPU_SET_BYTES, allowed)
        count = sum(k.intrinsic("ctpop", k.load(allowed + i)) for i in range(0, _CPU_SET_BYTES, WORD))
        k.compare_and_swap(state.field_address("threads"), 0, count)
    return k.max(state.threads, 1)


def _forget_workers(k: RuntimeFunction) -> None:
    k.pointer(POOL.seen_by(k).address).zero(POOL.nbytes)
    k.call(forget_users)


def _prepare_blas(k: _Portable) -> None:
    """A weak symbol is 0 unless the library that was linked has it."""
    for field, name in CONTROLS.items():
        k.unit.globals[f"@{name}"] = f"declare extern_weak void @{name}()"
        BLAS.seen_by(k).fill(**{field: k.address_named(f"@{name}")})


def _fail(k: RuntimeFunction, context: Value, request: Value, addresses: Value) -> int:
    return RunStatus.HOST_ERROR


def _constants(k: _Portable, program: CpuProgram) -> list[str]:
    symbols = [f"@constant.{i}" for i, _ in enumerate(program.constants)]
    for symbol, constant in zip(symbols, program.constants):
        escaped = "\\" + bytes_of(constant).hex("\\") if constant.nbytes else ""
        k.data(symbol, f'constant [{constant.nbytes} x i8] c"{escaped}"')
    return symbols


def _imported(k: Kernel, name: str) -> str:
    """As Fortran spells it."""
    symbol = f"@{name.partition('.')[2]}_"
    k.unit.globals[symbol] = f"declare void {symbol}()"
    return symbol
