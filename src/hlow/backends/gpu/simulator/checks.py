"""The check on each access: its bounds, its alignment and, in shared memory, that it races with no earlier one.

Shadow memory notes, for each shared element and each kind of access, one thread that made it and when.
"""

from __future__ import annotations

from enum import IntEnum

from hlow.backends.gpu.simulator.state import MOST_THREADS, Fault, State
from hlow.ir.dtypes import S64
from hlow.llvm.builder import Kernel, Unit
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value


class Access(IntEnum):
    READ = 0
    WRITE = 1
    ATOMIC = 2


SHADOW_BYTES = 8 * len(Access)  # for each byte of shared memory


def emit_access(unit: Unit) -> None:
    """`ptr sim_access(state, address, region, nbytes, alignment, kind, itemsize)`: the address, if it may be used.

    `itemsize` is 0 in global memory.
    """
    k = Kernel(unit, "sim_access")
    state, address = State(k), Pointer.parameter(k)
    region, nbytes, alignment, kind, itemsize = (k.parameter(S64) for _ in range(5))
    place = k.here(S64, 1, f"ptrtoint {address} to i64")
    offset, size = place - state.field("starts", region).load(S64), state.field("sizes", region).load(S64)
    size = k.select(kind.eq(Access.ATOMIC), (size + 3) & -4, size)  # the word that holds a narrow array's last element

    def refuse(condition: Value, fault: Fault, rival: Value | int = 0) -> None:
        with k.when(condition, rarely=True):
            with k.when(state["fault"].eq(Fault.NONE)):
                state["fault"], state["fault_thread"], state["fault_rival"] = fault, state["thread"], rival
                state["fault_region"], state["fault_offset"] = region, offset
            k.ret(state.field("sink"))

    refuse((offset < 0) | (offset > size - nbytes), Fault.OUT_OF_BOUNDS)
    refuse((place & (alignment - 1)).ne(0), Fault.MISALIGNED)
    with k.when(itemsize.ne(0)), k.loop(0, nbytes, itemsize) as byte:
        notes = state.field("shadow").load_pointer().at((place - state["shared"] + byte) * SHADOW_BYTES)
        for earlier in Access:
            note = notes.at(earlier, S64).load(S64)
            is_concurrent = _is_concurrent(state, note)
            clashes = kind.ne(earlier) | kind.eq(Access.WRITE)
            refuse(is_concurrent & clashes, Fault.RACE, note & (MOST_THREADS - 1))
            with k.when(kind.eq(earlier) & ~is_concurrent):
                notes.at(earlier, S64).store(state["clock"] * MOST_THREADS + state["thread"])
    k.ret(address)
    k.finish(prefix="", returns="ptr")


def _is_concurrent(state: State, note: Value) -> Value:
    """Whether an access was another thread's, with no barrier for the two of them since."""
    rival, thread = note & (MOST_THREADS - 1), state["thread"]
    since = state.k.select((rival ^ thread) < state["warp_size"], state["warp_since"], state["block_since"])
    return rival.ne(thread) & (note >= since * MOST_THREADS)
