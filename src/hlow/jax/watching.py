"""How a tool sees the programs that JAX compiles on hlow, and their calls. With no watcher, a call is untouched.

This does not import JAX, since a script may want to configure it first.
"""

from __future__ import annotations

import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from hlow.backends.backend import Runner
from hlow.backends.cpu.runtime import interception
from hlow.backends.cpu.runtime.loader import LoadedProgram, array_at
from hlow.driver import Build, Input
from hlow.ir import Shape
from hlow.ir.cached import cached
from hlow.ir.records import dataclass
from hlow.llvm.structs import words_at
from hlow.options import Options
from hlow.runtime.host import Host
from hlow.system.compiling import compiling

if TYPE_CHECKING:
    from hlow.jax.modules import Lowered
    from hlow.tools.inspection.clocks import ClockedProgram, Record


class Lowering(NamedTuple):
    """What only JAX knew of a program."""

    defined_at: str = ""  # the function's file and line, if it is the user's
    argument_names: Sequence[str] = ()
    for_xla: Any = None  # JAX's lowering by its own rules for the CPU, or the exception that came instead


@dataclass
class Call:
    """On one device. Its arrays may be read only while it is watched, and its times are `time.monotonic_ns`."""

    arguments: Callable[[], Sequence[Any]]
    results: Callable[[], Sequence[Any]] = tuple
    is_first_device: bool = True  # true once for each call of a program that runs on several
    start: int = 0
    end: int = 0
    record: Record | None = None  # of its kernels


class Watcher:
    sees_calls = False
    times_kernels = False
    needs_xla = False
    program_count = 0  # compiled while it watched

    def add(self, program: Program) -> None:
        """It has just been compiled."""

    def around(self, program: Program, call: Call) -> AbstractContextManager[None]:
        return nullcontext()


WATCHERS: list[Watcher] = []
LOWERINGS: weakref.WeakKeyDictionary[Any, Lowering] = weakref.WeakKeyDictionary()  # by each module's own MLIR context
COMPILED_BY_AUTHORS: weakref.WeakSet[Any] = weakref.WeakSet()  # the modules of functions that are not JAX's own
_programs: dict[int, weakref.ref[Program]] = {}  # unlike a WeakSet, it can be copied while another thread adds to it


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    WATCHERS.append(watcher)
    try:
        _tell_programs()
        yield
    finally:
        WATCHERS.remove(watcher)
        _tell_programs()


def _tell_programs() -> None:
    for reference in _programs.copy().values():
        if program := reference():
            program.follow_watchers()


class Program:
    """One compiled program. `code` is its machine code, or a runner for each device if Python runs it."""

    def __init__(
        self,
        lowered: Lowered,
        devices: Sequence[str],
        donated: frozenset[int],
        options: Options,
        code: LoadedProgram | dict[str, Runner],
    ) -> None:
        self.lowered, self.devices, self._code = lowered, devices, code
        self.name = lowered.interface.name
        self._options, self._donated = options, donated
        self.compile_seconds = time.perf_counter() - lowered.read_at
        self.lowering = LOWERINGS.pop(lowered.mlir.context, Lowering())
        self._runners = dict(code) if isinstance(code, dict) else {}
        self._interception: interception.Interception | None = None
        self._turns = itertools.count()
        self._compiling = threading.Lock()
        _programs[id(self)] = weakref.ref(self, partial(_programs.pop, id(self)))
        for watcher in WATCHERS:
            watcher.program_count += 1
            watcher.add(self)
        self.follow_watchers()

    @cached
    def build(self) -> Build:
        return Build(self.lowered.input, self._options, Host(self.devices[0]), self._donated)

    @cached
    def inputs(self) -> list[Shape]:
        return [leaf for shape in self.lowered.interface.entry.parameter_shapes for leaf in shape.leaves()]

    @property
    def arguments(self) -> list[str]:
        """Each one's shape, after its name if JAX gave it one."""
        names = self.lowering.argument_names if len(self.lowering.argument_names) == len(self.inputs) else ()
        return [f"{name}: {x}" if name else str(x) for x, name in itertools.zip_longest(self.inputs, names)]

    def with_source_lines(self) -> Build:
        return replace(self.build, input=Input.of(self.lowered.parse(with_locations=True)))

    @cached
    def clocked(self) -> ClockedProgram:
        from hlow.tools.inspection.clocks import ClockedProgram

        assert isinstance(self._code, LoadedProgram)
        with compiling():
            clocked = ClockedProgram(self.with_source_lines())
        interception.share_random_state(clocked.loaded, self._code)
        return clocked

    def follow_watchers(self) -> None:
        is_watched = any(watcher.sees_calls for watcher in WATCHERS)
        if isinstance(self._code, dict):
            for device, run in self._runners.items():
                self._code[device] = partial(self._call_runner, run) if is_watched else run
        elif is_watched or self._interception:
            self._interception = self._interception or interception.Interception(self._code, self._call_code)
            self._interception.switch(is_watched)

    def _is_first_device(self) -> bool:
        return next(self._turns) % len(self.devices) == 0

    def _call_runner(self, run: Runner, *arguments: Any) -> tuple[Any, ...]:
        call = Call(lambda: arguments, is_first_device=self._is_first_device())
        with self._watched(call):
            results = run(*arguments)
            call.results = lambda: results
        return results

    def _call_code(self, inputs: int, outputs: int) -> None:
        assert self._interception and isinstance(self._code, LoadedProgram)
        results = self.lowered.interface.entry.result_shape.leaves
        call = Call(lambda: _arrays_at(inputs, self.inputs), lambda: _arrays_at(outputs, list(results())))
        call.is_first_device = self._is_first_device()
        # The copy with clocks would start a handler's state afresh, and so could give other results.
        may_be_clocked = len(self.devices) == 1 and not self._code.has_state
        if may_be_clocked and any(watcher.times_kernels for watcher in WATCHERS):
            with self._compiling:
                call.record = self.clocked.new_record()
        with self._watched(call):
            if call.record:
                self.clocked.call(inputs, outputs, call.record)
            else:
                interception.call(self._interception.original, inputs, outputs)

    @contextmanager
    def _watched(self, call: Call) -> Iterator[None]:
        with ExitStack() as stack:
            for watcher in WATCHERS.copy():
                stack.enter_context(watcher.around(self, call))
            call.start = time.monotonic_ns()
            try:
                yield
            finally:
                call.end = time.monotonic_ns()


def _arrays_at(addresses: int, shapes: Sequence[Shape]) -> list[Any]:
    return list(map(array_at, words_at(addresses, len(shapes)), shapes))
