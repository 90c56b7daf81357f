"""The memory through which the simulator's driver, scheduler, checks and kernels talk to each other."""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from hlow.ir.dtypes import S64
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value

MOST_THREADS, MOST_ARGUMENTS = 1024, 1024
FINISHED = 0  # a site; those of barriers are positive, and those where only a warp meets are negative

_LAUNCH = ("threads", "warp_size", "blocks", "blocks_y", "backward", "shared", "shared_bytes", "shadow", "frames")
_PROGRESS = ("block_y", "block", "thread", "votes", "python")
# The clock ticks at each barrier. The next two are its readings at the block's latest, and at the running warp's.
_CLOCKS = ("clock", "block_since", "warp_since", "at_warp_barrier", "next_poll")
_FAULT = ("fault", "fault_thread", "fault_rival", "fault_region", "fault_offset")
STATE = np.dtype(
    [("sink", np.int64, 64)]  # where an access that is refused goes instead
    + [(name, np.int64) for name in _LAUNCH + _PROGRESS + _CLOCKS + _FAULT]
    + [(name, np.int64, MOST_THREADS) for name in ("sites", "handles", "sent", "received")]
    + [(name, np.int64, MOST_ARGUMENTS) for name in ("starts", "sizes", "numbers")]  # buffers, then shared arrays
)


class KernelFault(IntEnum):
    NONE = 0
    OUT_OF_BOUNDS = 1
    MISALIGNED = 2
    DIVERGED = 3
    RACE = 4
    INTERRUPTED = 5


class State:
    """The fields of a `STATE`, within a function whose next parameter points to one."""

    def __init__(self, k: Kernel) -> None:
        self.k, self.pointer = k, Pointer.parameter(k)

    def field(self, name: str, entry: Value | int = 0) -> Pointer:
        assert STATE.fields is not None
        return self.pointer.at(STATE.fields[name][1]).at(entry, S64)

    def __getitem__(self, name: str) -> Value:
        return self.field(name).load(S64)

    def __setitem__(self, name: str, value: Value | int) -> None:
        self.field(name).store(self.k.as_value(value, S64))
