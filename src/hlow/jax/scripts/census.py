"""Collecting a script's programs, and perhaps the times of their calls."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from hlow.jax.watching import Call, Program, Watcher
from hlow.runtime.collectives.replicas import Replicas
from hlow.runtime.devices import backend_of
from hlow.tools.inspection.explain import explain
from hlow.tools.inspection.script_report import Variant


class Census(Watcher):
    def __init__(self, *, is_timed: bool) -> None:
        self.sees_calls = self.times_kernels = is_timed
        self.variants: list[Variant] = []
        self._of: weakref.WeakKeyDictionary[Program, Variant] = weakref.WeakKeyDictionary()
        self._counting = threading.Lock()

    def add(self, program: Program) -> None:
        variant = Variant(program.name, program.lowering.defined_at, program.arguments, program.compile_seconds)
        if not self.times_kernels and program.devices[0] != "interpreter":
            build = program.with_source_lines()
            if (count := build.input.interface.partitioning.devices) > 1:
                build.replicas = Replicas(build.input.module(), count, None)
            variant.explanation = explain(build, backend_of(program.devices[0]).generate)
        self._of[program] = variant
        self.variants.append(variant)

    @contextmanager
    def around(self, program: Program, call: Call) -> Iterator[None]:
        try:
            yield
        finally:  # a call that Ctrl-C ends may be the very one to look at
            if call.is_first_device:
                with self._counting:
                    self._count(self._of[program], program, call)

    def _count(self, variant: Variant, program: Program, call: Call) -> None:
        variant.calls += 1
        if call.record is None:
            variant.seconds += (call.end - call.start) / 1e9
            return
        totals = call.record.totals
        variant.explanation = program.clocked.explanation
        variant.totals = totals.copy() if variant.totals is None else variant.totals + totals
        variant.seconds += int(totals[:, 1].sum()) / 1e9  # which leaves out the clocks' own time
