"""Loads a plan onto a driver, as steps, and runs them. The host queues work, and waits only where a step must."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from hlow.backends.gpu.emitters.program import GpuCode, Kernels, routine_of
from hlow.backends.gpu.runtime import custom_calls
from hlow.backends.gpu.runtime.commands import Choose, Loop, Place, Repeat, Step, Task, run_each
from hlow.backends.gpu.runtime.driver import Driver, Function, LibraryKernel, Memory, Work
from hlow.buffers.thunks import Call, Copy, Fill, For, Launch, Slice, Space, Switch, Thunk, While
from hlow.errors import UnsupportedError
from hlow.ir import Node, Op
from hlow.ir.host_calls import INITIAL_RNG_STATE, HostServices

_SCRATCH, _COUNTER = 0, 1
_KEPT_SCRATCH = 16 << 20  # bytes; up to this it is kept between runs, so that a graph finds it at the same address


class Executor:
    """A program, loaded onto a device. Make it and run it within `driver.current()`."""

    def __init__(
        self, code: GpuCode, driver: Driver, host: HostServices, call_for: Callable[[Node], LibraryKernel]
    ) -> None:
        self.code, self.driver, self.host, self._call_for, plan = code, driver, host, call_for, code.plan
        counter = np.array(divmod(INITIAL_RNG_STATE, 1 << 64)[::-1], np.uint64)
        self._resident = [Memory.holding(driver, array) for array in (counter, *plan.constants)]
        inputs_at = 1 + len(self._resident)
        self._first = {Space.CONSTANT: _COUNTER + 1, Space.INPUT: inputs_at, Space.OUTPUT: inputs_at + len(plan.inputs)}
        self._functions = driver.load(code.text, code.signatures) if code.signatures else []
        bases = self._first[Space.OUTPUT] + len(plan.outputs)
        self._steps = driver.with_graphs(self._sequence(plan.thunks), bases)
        self._spare_scratch: list[Memory] = []

    def run(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        nbytes = self.code.plan.scratch_bytes
        try:
            scratch = self._spare_scratch.pop()
        except IndexError:
            scratch = Memory(self.driver, nbytes)
        bases = [scratch.address, *[memory.address for memory in self._resident], *inputs, *outputs]
        run_each(self._steps, self.driver, bases)
        if nbytes <= _KEPT_SCRATCH:
            self._spare_scratch.append(scratch)

    def _place(self, each: Slice) -> Place:
        return (_SCRATCH, each.offset) if each.space is Space.SCRATCH else (self._first[each.space] + each.number, 0)

    def _task(self, slices: Sequence[Slice], work: Work, *, is_capturable: bool = True) -> Task:
        return Task([self._place(each) for each in slices], work, is_capturable)

    def _sequence(self, thunks: Sequence[Thunk]) -> list[Step]:
        return [self._step(thunk) for thunk in thunks]

    def _step(self, thunk: Thunk) -> Step:
        driver = self.driver
        if loop := self.code.loops.get(thunk):
            launch = partial(_launch_each, [(self._functions[loop.number], ())])
            return self._task(loop.slices, driver.named(launch, self.code.signatures[loop.number].name))
        match thunk:
            case Copy(source, destination):
                return self._task([destination, source], lambda at: driver.copy(at[0], at[1], source.nbytes))
            case Fill(destination, 0):
                return self._task([destination], lambda at: driver.zero(at[0], destination.nbytes))
            case Fill(destination, pattern):
                return self._task([destination], lambda at: driver.fill(at[0], destination.nbytes // 4, pattern))
            case For(count, body):
                return Repeat(count, self._sequence(body))
            case While(condition, predicate, body):
                return Loop(self._sequence(condition), self._place(predicate), self._sequence(body))
            case Switch(choice, branches):
                return Choose(self._place(choice), [self._sequence(branch) for branch in branches])
        task = self._launches(thunk, self.code.kernels[thunk]) if thunk in self.code.kernels else self._call(thunk)
        return task._replace(work=driver.named(task.work, _name_of(thunk.node)))

    def _launches(self, thunk: Launch | Call, kernels: Kernels) -> Task:
        base, start = self._place(thunk.workspace) if isinstance(thunk, Launch) else (_COUNTER, 0)
        places = [self._place(x) for x in (*[x for x in thunk.inputs if x not in thunk.outputs], *thunk.outputs)]
        places += [(base, start + offset) for offset in kernels.strategy.scratch_offsets[:-1]]
        return Task(places, partial(_launch_each, [(self._functions[i], numbers) for i, numbers in kernels.launches]))

    def _call(self, thunk: Launch | Call) -> Task:
        node = thunk.node
        if isinstance(thunk, Launch) and (routine := routine_of(node)):
            call, inputs = self._call_for(routine), [thunk.inputs[x.attrs["number"]] for x in routine.operands]
            return self._task([*inputs, *thunk.outputs, thunk.workspace], call.work, is_capturable=call.is_capturable)
        if node.op is not Op.HOST_CALL:
            raise UnsupportedError(f"{node.op} cannot run on {self.driver.name}", node.span)
        work = custom_calls.for_request(node.attrs["request"], self.driver, self.host)
        return self._task([*thunk.inputs, *thunk.outputs], work, is_capturable=False)


def _name_of(node: Node) -> str:
    return (node.origin and (node.origin.op_name or node.origin.name)) or node.op.text


def _launch_each(launches: Sequence[tuple[Function, Sequence[int]]], addresses: Sequence[int]) -> None:
    for function, numbers in launches:
        function(addresses, numbers)
