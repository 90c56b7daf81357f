"""hlow's programs and kernels in a `jax.profiler` trace. In XLA: PLUGIN_Profiler_Api, in profiler_c_api.h."""

from __future__ import annotations

import ctypes
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from hlow.jax.pjrt.protobuf import Message, encoded
from hlow.jax.watching import Call, Program, Watcher, watching
from hlow.llvm.runtime_functions import WORD, c_string, immortal
from hlow.llvm.structs import Field, Struct, Words
from hlow.system.capsules import new_capsule

_PROFILER_EXTENSION = 1
_PLANE = "/device:CUSTOM:0 hlow"  # the trace viewer shows only planes whose names start as XLA's do
_MOST_EVENTS = 1_000_000
_STATISTICS = {1: "source", 2: "scopes"}

_Label = tuple[str, ...]  # a kind of event's name, and then the value of each statistic


class _Args(Struct):
    size = Field()
    profiler = Field()
    data = Field()
    length = Field()


class _Trace(Watcher):
    sees_calls = times_kernels = True

    def __init__(self) -> None:
        self._kinds: dict[_Label, int] = {}  # a number for each
        self._events: dict[int, list[tuple[int, int, int]]] = defaultdict(list)  # by thread: a kind, a start, an end
        self._labels: dict[Program, list[_Label]] = {}
        self._room = _MOST_EVENTS
        self._start, self._start_since_epoch = time.monotonic_ns(), time.time_ns()

    @contextmanager
    def around(self, program: Program, call: Call) -> Iterator[None]:
        yield
        label: _Label = program.name, program.lowering.defined_at
        events = [(label, call.start, call.end)]
        if call.record and self._room > 0:
            labels = self._labels_of(program)
            events += [(labels[step], start, end) for step, start, end in call.record.events.tolist()]
        self._room -= len(events)
        line = self._events[threading.get_native_id()]
        line += [(self._kinds.setdefault(kind, len(self._kinds) + 1), start, end) for kind, start, end in events]

    def _labels_of(self, program: Program) -> list[_Label]:
        """Each step's."""
        from hlow.tools.inspection.formatting import few, places

        if program not in self._labels:
            self._labels[program] = [
                (
                    f"#{step.number} {step.emitter} {few(step.primitives or step.ops, 3)}".rstrip(),
                    places(step.sources),
                    ", ".join(step.scopes),
                )
                for step in program.clocked.explanation.steps
            ]
        return self._labels[program]

    def space(self) -> Message:
        """An XSpace, as in xplane.proto."""
        lines = [
            {1: thread, 2: f"thread {thread}", 3: self._start_since_epoch, 4: [self._event(*each) for each in events]}
            for thread, events in self._events.copy().items()
        ]
        kinds = [
            {1: number, 2: {1: number, 2: name, 5: [{1: key, 5: x} for key, x in zip(_STATISTICS, values) if x]}}
            for (name, *values), number in self._kinds.copy().items()
        ]
        statistics = [{1: key, 2: {1: key, 2: name}} for key, name in _STATISTICS.items()]
        plane = {2: _PLANE, 3: lines, 4: kinds, 5: statistics}
        return {1: [plane] if lines else []}

    def _event(self, kind: int, start: int, end: int) -> Message:
        return {1: kind, 2: max(start - self._start, 0) * 1000, 3: (end - start) * 1000}


class _Profiler:
    """jaxlib runs one trace at a time."""

    def __init__(self) -> None:
        self._trace: _Trace | None = None
        self._running = ExitStack()
        self._data = b""

    def start(self, _: _Args) -> None:
        self._trace = _Trace()
        self._running.enter_context(watching(self._trace))

    def stop(self, _: _Args) -> None:
        self._running.close()

    def collect(self, call: _Args) -> None:
        self._data = encoded(self._trace.space()) if self._trace else b""
        call.fill(data=ctypes.cast(ctypes.c_char_p(self._data), ctypes.c_void_p).value or 0, length=len(self._data))

    def forget(self, call: _Args) -> None:
        self.stop(call)
        self._trace, self._data = None, b""


def make_profiler_api() -> object:
    """A capsule with a PJRT_Api that has only the profiler's extension."""
    profiler = _Profiler()
    create_to_collect = profiler.forget, profiler.forget, profiler.start, profiler.stop, profiler.collect
    functions = [0, 0, 0, *map(_c_function, create_to_collect)]  # the first three read errors, and it makes none
    api = immortal(Words([(2 + len(functions)) * WORD, 0, *functions]))
    extension = immortal(Words([5 * WORD, _PROFILER_EXTENSION, 0, api.address, 0]))
    table = immortal(Words([2 * WORD, extension.address]))
    return new_capsule(table.address, c_string("pjrt_c_api"), None)


def _c_function(function: Callable[[_Args], None]) -> int:
    pointer = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)(lambda address: function(_Args(address)))
    return ctypes.cast(immortal(pointer), ctypes.c_void_p).value or 0
