"""A long run of kernel launches as a table, which one loop walks. In XLA: ThunkExecutor's sequential mode.

A deep model has few distinct kernels but thousands of launches, and as code they would be most of its text.

A row is one kernel: what to do once its block is filled, and then that block as a member of a group (see `tasks`), with
a *place* for each argument. A place is a number of bytes above three bits that say where they count from.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from hlow.backends.cpu.emitters.kernels import KernelEmitter, PhaseFunction, call
from hlow.backends.cpu.emitters.tasks import GROUP_HEADER, TASK_HEADER, group_task_function
from hlow.backends.cpu.emitters.thunks import overwritten_by
from hlow.backends.cpu.runtime.abi import Slot
from hlow.buffers.thunks import Launch, Slice, Space
from hlow.ir.dtypes import S64
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value

_CALL, _HOLD = 0, -1  # a row's action: call it here, or wait for the rest of its group; any other is a count of tasks
_HEADER = GROUP_HEADER + TASK_HEADER
_BITS = 3
_BASES = {Space.SCRATCH: 0, Space.INPUT: 1, Space.OUTPUT: 2, Space.CONSTANT: 3}  # all but the first hold addresses


class LaunchTable:
    def __init__(self, kernels: KernelEmitter, *, is_awake: bool) -> None:
        self._kernels, self._is_awake = kernels, is_awake
        self._rows: list[str] = []
        self._words = self._widest = 0

    def add(self, launch: Launch) -> None:
        for function in self._functions(launch):
            forks = function.phase.is_worth_a_fork(is_awake=self._is_awake)
            action = function.phase.tasks(self._kernels.threads) if forks else _CALL
            self._widest = max(self._widest, self._add_row(action, function, launch))

    def add_group(self, launches: Sequence[Launch]) -> None:
        """Kernels of one phase each, as one job."""
        functions = [self._functions(launch)[0] for launch in launches]
        total = sum(function.phase.tasks(self._kernels.threads) for function in functions)
        actions = [_HOLD] * (len(launches) - 1) + [total]
        self._widest = max(self._widest, sum(map(self._add_row, actions, functions, launches)))

    def emit(self, k: Kernel, parameters: Sequence[Pointer]) -> None:
        """`parameters` are those of `run`."""
        rows = ",\n".join(self._rows)
        symbol = f"@launches.{hashlib.blake2b(rows.encode(), digest_size=16).hexdigest()}"
        k.unit.globals[symbol] = f"{symbol} = private constant [{self._words} x i64] [\n{rows}], align 8"
        table, block = Pointer(k.root, symbol), Pointer.stack(k, 8 * self._widest, 8)
        k.call_outlined("walk", _walk, *parameters, table, k.constant(self._words, S64), block)

    def _functions(self, launch: Launch) -> list[PhaseFunction]:
        return self._kernels.functions(launch.node, 0, overwritten_by(launch))

    def _add_row(self, action: int, function: PhaseFunction, launch: Launch) -> int:
        """Give the length of its block."""
        phase, threads = function.phase, self._kernels.threads
        places = [_place(each) for each in (launch.workspace, *launch.inputs, *launch.outputs)]
        length = _HEADER + 1 + len(places)
        tasks, grain = (phase.tasks(threads), phase.grain(threads)) if action and phase.is_shared else (1, phase.units)
        words = action, tasks, length, f"ptrtoint (ptr {function.symbol} to i64)", grain, phase.units, *places
        self._rows.append(", ".join([f"i64 {word}" for word in words]))
        self._words += len(words)
        self._kernels.forks |= action != _CALL
        return length


def _place(each: Slice) -> int:
    return (each.offset if each.space is Space.SCRATCH else 8 * each.number) << _BITS | _BASES[each.space]


def _walk(
    k: Kernel,
    context: Pointer,
    inputs: Pointer,
    outputs: Pointer,
    scratch: Pointer,
    table: Pointer,
    words: Value,
    start: Pointer,
) -> None:
    bases = Pointer.stack(k, 8 * len(_BASES), 8)
    for number, base in enumerate((scratch, inputs, outputs, context.load_pointer(Slot.CONSTANTS))):
        bases.store_pointer(base, number)
    local, imports = context.load_pointer(Slot.LOCAL), context.load_pointer(Slot.IMPORTS)
    done, held = k.variable(k.constant(0, S64)), k.variable(k.constant(0, S64))
    with k.repeat() as leave_if:
        leave_if(done.get() >= words)
        row, block = table.at(done.get(), S64), start.at(held.get(), S64)
        action, length = row.load(S64), row.at(2, S64).load(S64)
        arguments = block.at(_HEADER, S64)
        arguments.store_pointer(imports)
        with k.loop(_HEADER + 1, length) as i:  # the row has an action where the block has the imports
            place = row.at(i, S64).load(S64)
            which = place & ((1 << _BITS) - 1)
            address = bases.load_pointer(which).at(place >> _BITS)
            slot = block.at(i, S64)
            slot.store_pointer(address)
            # With no branch to mispredict: an address in the scratch is read back from where it has just been put.
            source = k.here(S64, 1, f"select {which.eq(0)}, {slot}, {address}")
            slot.store_pointer(Pointer(source.scope, source.name).load_pointer())
        done.set(done.get() + length)
        with k.when(action.eq(_CALL)):
            begin, end = k.constant(0, S64), row.at(_HEADER, S64).load(S64)
            call(k, row.load_pointer(1 + GROUP_HEADER).name, arguments, begin, end, local)
        with k.otherwise():
            block.copy_from(row.at(1, S64), 8 * _HEADER)
            held.set(k.select(action.eq(_HOLD), held.get() + length, 0))
            with k.when(action.ne(_HOLD)):
                fork = context.load_pointer(Slot.PARALLEL_FOR).name
                k.do(f"call void {fork}({context}, ptr {group_task_function(k.unit)}, {start}, {action})")
