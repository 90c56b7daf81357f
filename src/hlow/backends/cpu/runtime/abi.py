"""The calling convention between a compiled program and the process that runs it.

A program is one function, `i32 run(ptr context, ptr inputs, ptr outputs, ptr scratch)`. `inputs` and `outputs` are
arrays of addresses, each aligned to its element type; `scratch` is 64-byte aligned. The code holds no absolute
address: all that it needs is in the context, an array of 8-byte slots that belongs to one call.
"""

from __future__ import annotations

import math
from enum import IntEnum
from typing import Any

import numpy as np

from hlow.ir import Computation
from hlow.ir.records import dataclass


class Slot(IntEnum):
    # void (ptr context, ptr task, ptr arguments, i64 count). Calls `void task(ptr arguments, i64 number, ptr local)`
    # once for each number below `count`, on any threads, and returns when all are done. `local` is memory of that
    # thread's own, of `CpuProgram.local_bytes`. A task may call it too, through a copy of the context with a LOCAL of
    # its own; those tasks run inline.
    PARALLEL_FOR = 0
    LOCAL = 1  # the calling thread's `local`
    CONSTANTS = 2  # an array with the address of each of `CpuProgram.constants`
    IMPORTS = 3  # an array with the address of each of `CpuProgram.imports`
    # i32 (ptr context, i64 request, ptr addresses): do one of `CpuProgram.requests`, on its operands and then its
    # results. Returns a RunStatus.
    CALL_HOST = 4
    CANCEL = 5  # the address of an i32; when it is not zero, a while loop calls POLL
    POLL = 6  # i32 (ptr context): returns a RunStatus, and the program stops unless that is OK
    RANDOM_STATE = 7  # the address of the executable's 128-bit counter
    PROGRAM = 8  # the runtime's `ProgramSettings` for the executable
    RUN_ID = 9  # 0, until a custom call asks for one
    USE_BLAS = 10  # void (ptr context, i64 use): wait until the library may be used so; NONE ends that
    MEMBER = 11  # the runtime's `Member`, if the program runs on several devices of this process
    WHILE_WAITING = 12  # 0, or void (ptr arguments), which PARALLEL_FOR calls now and then while it waits for workers


class BlasUse(IntEnum):
    NONE = 0
    SERIAL = 1  # on the threads that call it
    THREADED = 2  # by one thread, and the library's own


class RunStatus(IntEnum):
    OK = 0
    HOST_ERROR = 1
    INTERRUPTED = 2
    OUT_OF_MEMORY = 3
    WANTS_HOST = 4  # only from a task of a parallel loop to its caller


@dataclass(frozen=True)
class CpuProgram:
    """What must be at hand to call `run`."""

    text: str  # LLVM's; empty if it was compiled as it was written
    constants: tuple[np.ndarray[Any, Any], ...]  # contiguous
    imports: tuple[str, ...]  # "blas.sgemm", "lapack.dgetrf": SciPy's function pointers
    requests: tuple[Computation, ...]  # of its HOST_CALLs
    scratch_bytes: int
    local_bytes: int
    is_parallel: bool  # whether it uses PARALLEL_FOR
    is_brief: bool  # whether it surely ends within microseconds, so that a caller need not drop the GIL
    # The inputs, outputs and constants that its requests see: the name of each one's Space, its number and its bytes.
    exposed: tuple[tuple[str, int, int], ...] = ()
    cost: float = math.inf  # roughly its instructions; infinite if it may not end, as a loop or a request may not
    has_loops: bool = True
    entry: str = "run"  # its name
    # A generic program has no text: `steps` runs it, on these kernels. It is specialised after at most so many calls.
    generic_kernels: tuple[str, ...] = ()
    generic_calls: int = 0
    generic_loss: int = 0  # what each of them costs, beyond a call of specialised code
