"""The functions that the thread pool calls, and the blocks of words that they are given.

A kernel's block is its function, its grain and its count of units, and then its arguments. In a group, each kernel's
block follows its count of tasks, and the length of all that.
"""

from __future__ import annotations

from hlow.backends.cpu.emitters.kernels import call
from hlow.ir.dtypes import S64
from hlow.llvm.builder import Kernel, Unit
from hlow.llvm.pointers import Pointer

TASK_HEADER = 3  # words ahead of a kernel's arguments
GROUP_HEADER = 2  # more, for each kernel of a group


def task_function(unit: Unit) -> str:
    return unit.outline("task", _task)


def group_task_function(unit: Unit) -> str:
    return unit.outline("group_task", _group_task)


def _task(k: Kernel) -> None:
    """It turns a task's number into a range of units."""
    block, number, local = Pointer.parameter(k, readonly=True), k.parameter(S64), Pointer.parameter(k)
    grain, units = (block.at(i, S64).load(S64) for i in (1, 2))
    begin, arguments = number * grain, block.at(TASK_HEADER, S64)
    call(k, block.load_pointer().name, arguments, begin, k.min(begin + grain, units), local)


def _group_task(k: Kernel) -> None:
    """It finds the kernel that a task's number falls in."""
    start, number, local = Pointer.parameter(k, readonly=True), k.parameter(S64), Pointer.parameter(k)
    offset, own = k.variable(k.constant(0, S64)), k.variable(number)
    with k.repeat() as leave_if:
        tasks, length = (start.at(offset.get() + i, S64).load(S64) for i in (0, 1))
        leave_if(own.get() < tasks)
        own.set(own.get() - tasks)
        offset.set(offset.get() + length)
    block = start.at(offset.get() + GROUP_HEADER, S64)
    k.do(f"call void {task_function(k.unit)}({block}, {own.get()}, {local})")
