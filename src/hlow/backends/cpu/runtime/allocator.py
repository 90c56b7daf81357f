"""A caching allocator for results and scratch. Large blocks are reused, since page faults cost more than most kernels.

There is a free list for each size class, eight classes to a power of two, and one spin lock for them all.
"""

from __future__ import annotations

import mmap
import os

from hlow.backends.cpu import tuning
from hlow.buffers.alignment import ALIGNMENT
from hlow.llvm.runtime_functions import WORD, RuntimeFunction
from hlow.llvm.structs import Bytes, Field, Struct
from hlow.llvm.values import Value
from hlow.system.resources import swap_space, usable_memory

LARGEST = 1 << 60
_STEP_BITS = 3
_CLASSES = 64 << _STEP_BITS


class BlockHeader(Struct):
    """What lies just before a block."""

    start = Field()  # what malloc gave
    capacity = Field()
    free_list = Field()  # where it goes when released; 0 for a small block
    next = Field()


class Allocator(Struct):
    lock = Field(atomic=True)
    held = Field()  # bytes on the lists
    lists = Bytes(_CLASSES * WORD)
    limit = Field()  # of `held`
    largest = Field()  # of a block


def _new_allocator() -> Allocator:
    memory, swap = usable_memory(), swap_space()
    # Linux grants a block that is beyond a container's quota, and kills the process that then writes to it.
    return Allocator.singleton(limit=min(memory // 8, 4 << 30), largest=LARGEST if swap is None else memory + swap)


ALLOCATOR = _new_allocator()


def allocate(k: RuntimeFunction, nbytes: Value) -> Value:
    """An aligned block, or 0 if there is no memory for it."""
    with k.when(nbytes < tuning.LEAST_RECYCLED_BYTES):
        k.return_(k.call(_fresh, nbytes, 0))
    allocator = ALLOCATOR.seen_by(k)
    k.return_if(nbytes > allocator.largest, 0)
    shift = 63 - _STEP_BITS - k.intrinsic("ctlz", nbytes - 1, flags=["i1 false"])
    steps = (nbytes - 1) >> shift  # from 8 to 15
    capacity = (steps + 1) << shift
    size_class = (shift << _STEP_BITS) + steps
    free_list = allocator.lists + size_class * WORD
    with k.spin_locked(ALLOCATOR.seen_by(k)):
        block = k.load(free_list)
        with k.when(block.ne(0)):
            k.store(free_list, _header(block).next)
            allocator.held -= capacity
    k.return_if(block.ne(0), block)
    block = k.call(_fresh, capacity, free_list)
    k.return_if(block.ne(0), block)
    k.call(trim)
    return k.call(_fresh, capacity, free_list)


def release(k: RuntimeFunction, block: Value) -> None:
    allocator, header = ALLOCATOR.seen_by(k), _header(block)
    with k.when(header.free_list.eq(0) | (header.capacity > allocator.limit)):
        k.call("free", header.start)
        k.return_(0)
    # Starting afresh drops the sizes that are no longer used; those that are soon come back.
    with k.when(allocator.held + header.capacity > allocator.limit):
        k.call(trim)
    with k.spin_locked(ALLOCATOR.seen_by(k)):
        header.next = k.load(header.free_list)
        k.store(header.free_list, block)
        allocator.held += header.capacity


def trim(k: RuntimeFunction) -> None:
    """Give every free block back to the system."""
    allocator = ALLOCATOR.seen_by(k)
    with k.spin_locked(ALLOCATOR.seen_by(k)):
        with k.loop(allocator.lists, allocator.lists + _CLASSES * WORD, WORD) as free_list, k.repeat() as leave_if:
            block = k.load(free_list)
            leave_if(block.eq(0))
            k.store(free_list, _header(block).next)
            k.call("free", _header(block).start)
        allocator.held = 0


def _fresh(k: RuntimeFunction, capacity: Value, free_list: Value) -> Value:
    start = k.call("malloc", capacity + (BlockHeader.nbytes + ALIGNMENT))
    k.return_if(start.eq(0), 0)
    block = (start + (BlockHeader.nbytes + ALIGNMENT - 1)) & -ALIGNMENT
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with k.when(capacity >= tuning.LEAST_HUGE_PAGE_BYTES):
            k.call("madvise", block & -mmap.PAGESIZE, capacity, mmap.MADV_HUGEPAGE)
    _header(block).fill(start=start, capacity=capacity, free_list=free_list)
    return block


def _header(block: Value) -> BlockHeader:
    return BlockHeader(block - BlockHeader.nbytes)


def _after_fork() -> None:
    if ALLOCATOR.lock:  # a thread that no longer exists was changing the lists
        limit, largest = ALLOCATOR.limit, ALLOCATOR.largest
        ALLOCATOR.clear()
        ALLOCATOR.fill(limit=limit, largest=largest)


os.register_at_fork(after_in_child=_after_fork)
