"""Commands: a loaded plan's thunks, as work on addresses, in loops and branches. In XLA: CommandBufferThunk.

`run` drives a command from the host. `with_command_buffers` leaves sequences of them to the device, as CUDA graphs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from hlow.backends.gpu.tuning import GRAPH_MIN_COMMANDS
from hlow.system import cancellation

Work = Callable[[Sequence[int]], None]  # does an instruction on the addresses of its operands and then its results
Download = Callable[[np.ndarray[Any, Any], int], None]  # waits, and copies from an address on the device
Bases = Sequence[int]  # one run's addresses: the scratch, the random counter, the constants, the inputs, the outputs
BufferRef = tuple[int, int]  # which of the bases, and how many bytes on


class WorkCommand(NamedTuple):
    """A launch, a copy, a fill or a call."""

    buffers: Sequence[BufferRef]
    work: Work
    is_capturable: bool = True  # whether all that it does is to queue work on the device

    def run(self, download: Download, bases: Bases) -> None:
        self.work([bases[base] + offset for base, offset in self.buffers])


class ForCommand(NamedTuple):
    trips: int
    body: Sequence[Command]

    @property
    def is_capturable(self) -> bool:
        return all(x.is_capturable for x in self.body)

    def run(self, download: Download, bases: Bases) -> None:
        for _ in range(self.trips):
            cancellation.check()
            run_each(self.body, download, bases)


class WhileCommand(NamedTuple):
    condition: Sequence[Command]
    predicate: BufferRef
    body: Sequence[Command]

    @property
    def is_capturable(self) -> bool:
        return all(x.is_capturable for x in (*self.condition, *self.body))

    def run(self, download: Download, bases: Bases) -> None:
        run_each(self.condition, download, bases)
        while _read(download, bases, self.predicate, np.bool_):
            cancellation.check()
            run_each([*self.body, *self.condition], download, bases)


class SwitchCommand(NamedTuple):
    choice: BufferRef  # of an s32; out of range, it picks the last branch
    branches: Sequence[Sequence[Command]]

    @property
    def is_capturable(self) -> bool:
        return all(x.is_capturable for branch in self.branches for x in branch)

    def run(self, download: Download, bases: Bases) -> None:
        choice = _read(download, bases, self.choice, np.uint32)
        run_each(self.branches[min(choice, len(self.branches) - 1)], download, bases)


Command = WorkCommand | ForCommand | WhileCommand | SwitchCommand


def run_each(commands: Sequence[Command], download: Download, bases: Bases) -> None:
    for command in commands:
        command.run(download, bases)


def with_command_buffers(
    commands: Sequence[Command], record: Callable[[Sequence[Command]], Work], bases: int
) -> list[Command]:
    """Each sequence that can be captured, as one command on all the bases. A loop that cannot stays the host's."""

    def inner(commands: Sequence[Command]) -> list[Command]:
        return with_command_buffers(commands, record, bases)

    made: list[Command] = []
    for is_capturable, group in groupby(commands, lambda command: command.is_capturable):
        sequence = list(group)
        has_control_flow = not all(isinstance(x, WorkCommand) for x in sequence)
        if is_capturable and (has_control_flow or len(sequence) >= GRAPH_MIN_COMMANDS):
            sequence = [WorkCommand([(base, 0) for base in range(bases)], record(sequence), is_capturable=False)]
        for command in sequence:
            match command:
                case ForCommand(trips, body):
                    command = ForCommand(trips, inner(body))
                case WhileCommand(condition, predicate, body):
                    command = WhileCommand(inner(condition), predicate, inner(body))
                case SwitchCommand(choice, branches):
                    command = SwitchCommand(choice, list(map(inner, branches)))
            made.append(command)
    return made


def _read(download: Download, bases: Bases, buffer: BufferRef, kind: type[np.generic]) -> int:
    scalar = np.empty((), kind)
    download(scalar, bases[buffer[0]] + buffer[1])
    return int(scalar)
