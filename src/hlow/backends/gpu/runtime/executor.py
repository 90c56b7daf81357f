"""The executor: loads a plan's thunks onto a driver, as commands, and runs them. In XLA: GpuExecutable."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from hlow.backends.gpu.emitters.program import GpuCode, KernelSequence, library_call_of
from hlow.backends.gpu.runtime import commands, custom_calls
from hlow.backends.gpu.runtime.commands import BufferRef, Command, Work, WorkCommand
from hlow.backends.gpu.runtime.driver import DeviceMemory, Driver, Function, LibraryKernel
from hlow.backends.gpu.tuning import KEPT_SCRATCH_BYTES
from hlow.buffers.thunks import Call, Copy, Fill, For, Launch, Slice, Space, Switch, Thunk, While
from hlow.errors import UnsupportedError
from hlow.ir import Node, Op
from hlow.ir.host_calls import INITIAL_RNG_STATE, HostServices

_SCRATCH, _COUNTER = 0, 1


class Executor:
    """A program, loaded onto a device. Make it and run it within `driver.current()`."""

    def __init__(
        self, code: GpuCode, driver: Driver, host: HostServices, library_kernel_of: Callable[[Node], LibraryKernel]
    ) -> None:
        self.code, self.driver, self.host, self._library_kernel_of = code, driver, host, library_kernel_of
        plan = code.plan
        counter = np.array(divmod(INITIAL_RNG_STATE, 1 << 64)[::-1], np.uint64)
        self._resident = [DeviceMemory.holding(driver, array) for array in (counter, *plan.constants)]
        inputs_at = 1 + len(self._resident)
        self._first = {Space.CONSTANT: _COUNTER + 1, Space.INPUT: inputs_at, Space.OUTPUT: inputs_at + len(plan.inputs)}
        self._functions = driver.load(code.text, code.signatures) if code.signatures else []
        bases = self._first[Space.OUTPUT] + len(plan.outputs)
        self._commands = driver.with_command_buffers(self._sequence(plan.thunks), bases)
        self._spare_scratch: list[DeviceMemory] = []

    def run(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        nbytes = self.code.plan.scratch_bytes
        try:
            scratch = self._spare_scratch.pop()
        except IndexError:
            scratch = DeviceMemory(self.driver, nbytes)
        bases = [scratch.address, *[memory.address for memory in self._resident], *inputs, *outputs]
        commands.run_each(self._commands, self.driver.download, bases)
        if nbytes <= KEPT_SCRATCH_BYTES:
            self._spare_scratch.append(scratch)

    def _buffer(self, each: Slice) -> BufferRef:
        return (_SCRATCH, each.offset) if each.space is Space.SCRATCH else (self._first[each.space] + each.number, 0)

    def _work(self, slices: Sequence[Slice], work: Work, *, is_capturable: bool = True) -> WorkCommand:
        return WorkCommand([self._buffer(each) for each in slices], work, is_capturable)

    def _sequence(self, thunks: Sequence[Thunk]) -> list[Command]:
        return [self._command(thunk) for thunk in thunks]

    def _command(self, thunk: Thunk) -> Command:
        driver = self.driver
        if loop := self.code.loops.get(thunk):
            launch = partial(_launch_each, [(self._functions[loop.number], ())])
            return self._work(loop.slices, driver.named(launch, self.code.signatures[loop.number].name))
        match thunk:
            case Copy(source, destination):
                return self._work([destination, source], lambda at: driver.copy(at[0], at[1], source.nbytes))
            case Fill(destination, 0):
                return self._work([destination], lambda at: driver.zero(at[0], destination.nbytes))
            case Fill(destination, pattern):
                return self._work([destination], lambda at: driver.fill(at[0], destination.nbytes // 4, pattern))
            case For(count, body):
                return commands.ForCommand(count, self._sequence(body))
            case While(condition, predicate, body):
                return commands.WhileCommand(self._sequence(condition), self._buffer(predicate), self._sequence(body))
            case Switch(choice, branches):
                return commands.SwitchCommand(self._buffer(choice), [self._sequence(branch) for branch in branches])
        command = self._launches(thunk, self.code.kernels[thunk]) if thunk in self.code.kernels else self._call(thunk)
        return command._replace(work=driver.named(command.work, _name_of(thunk.node)))

    def _launches(self, thunk: Launch | Call, kernels: KernelSequence) -> WorkCommand:
        base, start = self._buffer(thunk.workspace) if isinstance(thunk, Launch) else (_COUNTER, 0)
        buffers = [self._buffer(x) for x in (*[x for x in thunk.inputs if x not in thunk.outputs], *thunk.outputs)]
        buffers += [(base, start + offset) for offset in kernels.strategy.scratch_offsets[:-1]]
        launches = [(self._functions[i], numbers) for i, numbers in kernels.launches]
        return WorkCommand(buffers, partial(_launch_each, launches))

    def _call(self, thunk: Launch | Call) -> WorkCommand:
        node = thunk.node
        if isinstance(thunk, Launch) and (call := library_call_of(node)):
            kernel = self._library_kernel_of(call)
            inputs = [thunk.inputs[x.attrs["number"]] for x in call.operands]
            slices = [*inputs, *thunk.outputs, thunk.workspace]
            return self._work(slices, kernel.work, is_capturable=kernel.is_capturable)
        if node.op is not Op.HOST_CALL:
            raise UnsupportedError(f"{node.op} cannot run on {self.driver.name}", node.span)
        work = custom_calls.for_request(node.attrs["request"], self.driver, self.host)
        return self._work([*thunk.inputs, *thunk.outputs], work, is_capturable=False)


def _name_of(node: Node) -> str:
    return (node.origin and (node.origin.op_name or node.origin.name)) or node.op.text


def _launch_each(launches: Sequence[tuple[Function, Sequence[int]]], addresses: Sequence[int]) -> None:
    for function, numbers in launches:
        function(addresses, numbers)
