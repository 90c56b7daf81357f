"""A loaded program's settings, and the floating-point mode (FTZ and DAZ) that its threads run in."""

from __future__ import annotations

from hlow.backends.cpu.runtime.abi import Slot
from hlow.ir.dtypes import S32, S64
from hlow.llvm.runtime_functions import WORD, RuntimeFunction
from hlow.llvm.structs import Bytes, Field, Struct
from hlow.llvm.values import Value

_X86_FLUSH = 0x8040  # MXCSR: flush to zero, and denormals are zero
_ARM_FLUSH = 1 << 24  # FPCR: flush to zero


class ProgramSettings(Struct):
    """One loaded program."""

    context = Bytes(len(Slot) * WORD)  # each call starts from a copy
    run = Field()
    scratch_bytes = Field()
    local_bytes = Field()  # of each thread; theirs lie one after another
    threads = Field()
    processors = Field()  # that all callers and workers together may keep busy
    blas_threads = Field()  # at most
    is_brief = Field()  # as in `CpuProgram`; the thread pool does not count its callers
    flushes = Field()  # whether subnormals count as zero
    natives = Field()  # for each request, the two words of its `CallSite.native`
    server = Field()  # the Python function that does the other requests, and raises the errors of these
    realignment = Field()  # for `run_aligned`
    replication = Field()  # for `run_member`
    interceptor = Field()  # the Python function that runs in its place, while a tool watches it
    random_state = Bytes(16, align=16)


def settings_of(k: RuntimeFunction, context: Value) -> ProgramSettings:
    return ProgramSettings(k.load(context + Slot.PROGRAM * WORD))


def set_flushing(k: RuntimeFunction, flushes: Value) -> Value:
    """Make this thread flush subnormals or keep them, and tell which it did before."""
    if k.target.is_x86:
        bits, saved = _X86_FLUSH, k.stack(1)
        k.do(k.call_text("void", "@llvm.x86.sse.stmxcsr", k.pointer(saved)))
        old = k.load(saved, S32)
    else:
        bits, old = _ARM_FLUSH, k.here(S64, 1, k.call_text("i64", "@llvm.aarch64.get.fpcr"))
    new = k.select(flushes.ne(0), old | bits, old & ~bits)
    with k.when(new.ne(old)):
        if k.target.is_x86:
            k.store(saved, new, S32)
            k.do(k.call_text("void", "@llvm.x86.sse.ldmxcsr", k.pointer(saved)))
        else:
            k.do(k.call_text("void", "@llvm.aarch64.set.fpcr", new))
    return old & bits
