"""The sanitiser: checks each access's bounds and alignment and, in shared memory, detects data races.

Shadow memory records, for each shared element and each kind of access, one thread that made it and when.
"""

from __future__ import annotations

from enum import IntEnum

from hlow.backends.gpu.simulator.state import MOST_THREADS, KernelFault, State
from hlow.ir.dtypes import S64
from hlow.llvm.builder import Kernel, Unit
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value


class AccessKind(IntEnum):
    READ = 0
    WRITE = 1
    ATOMIC = 2


SHADOW_BYTES = 8 * len(AccessKind)  # for each byte of shared memory


def emit_access(unit: Unit) -> None:
    """`ptr sim_access(state, address, region, nbytes, alignment, kind, itemsize)`: the address, if it may be used.

    `itemsize` is 0 in global memory.
    """
    k = Kernel(unit, "sim_access")
    state, address = State(k), Pointer.parameter(k)
    region, nbytes, alignment, kind, itemsize = (k.parameter(S64) for _ in range(5))
    location = k.here(S64, 1, f"ptrtoint {address} to i64")
    offset, size = location - state.field("starts", region).load(S64), state.field("sizes", region).load(S64)
    # An atomic may touch the whole word that holds a narrow array's last element.
    size = k.select(kind.eq(AccessKind.ATOMIC), (size + 3) & -4, size)

    def refuse(condition: Value, fault: KernelFault, rival: Value | int = 0) -> None:
        with k.when(condition, rarely=True):
            with k.when(state["fault"].eq(KernelFault.NONE)):
                state["fault"], state["fault_thread"], state["fault_rival"] = fault, state["thread"], rival
                state["fault_region"], state["fault_offset"] = region, offset
            k.ret(state.field("sink"))

    refuse((offset < 0) | (offset > size - nbytes), KernelFault.OUT_OF_BOUNDS)
    refuse((location & (alignment - 1)).ne(0), KernelFault.MISALIGNED)
    with k.when(itemsize.ne(0)), k.loop(0, nbytes, itemsize) as byte:
        shadow = state.field("shadow").load_pointer().at((location - state["shared"] + byte) * SHADOW_BYTES)
        for earlier in AccessKind:
            stamp = shadow.at(earlier, S64).load(S64)
            is_concurrent = _is_concurrent(state, stamp)
            clashes = kind.ne(earlier) | kind.eq(AccessKind.WRITE)
            refuse(is_concurrent & clashes, KernelFault.RACE, stamp & (MOST_THREADS - 1))
            with k.when(kind.eq(earlier) & ~is_concurrent):
                shadow.at(earlier, S64).store(state["clock"] * MOST_THREADS + state["thread"])
    k.ret(address)
    k.finish(prefix="", returns="ptr")


def _is_concurrent(state: State, stamp: Value) -> Value:
    """Whether an access was another thread's, with no barrier for the two of them since."""
    rival, thread = stamp & (MOST_THREADS - 1), state["thread"]
    since = state.k.select((rival ^ thread) < state["warp_size"], state["warp_since"], state["block_since"])
    return rival.ne(thread) & (stamp >= since * MOST_THREADS)
