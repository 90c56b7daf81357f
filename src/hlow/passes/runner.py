"""The pass manager: it runs a list of passes, and times, dumps and verifies each. In XLA: HloPassPipeline."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence

from hlow.ir import Computation, DType, Op
from hlow.ir.records import NamedTuple
from hlow.options import Options
from hlow.passes.dumps import Dump
from hlow.system.progress import stage


class Pass(NamedTuple):
    name: str
    run: Callable[[Computation], Computation]  # gives its argument itself if it changes nothing
    is_idempotent: bool = False  # if so, it is skipped when nothing has changed since it last ran
    needs: Collection[Op | DType] = ()  # if any are named, it is skipped in a program with none of them

    def applies_to(self, entry: Computation) -> bool:
        return not self.needs or any(x in (entry.ops if isinstance(x, Op) else entry.dtypes) for x in self.needs)


class PassRunner:
    """Runs the passes of one compile, whose dumps it numbers in order."""

    always_verifies = False  # otherwise only under `dump`, since verifying takes about as long as a pass

    def __init__(self, options: Options) -> None:
        self._dump, self._verifies = Dump(options.dump), bool(options.dump) or self.always_verifies
        self._done = 0
        self._last_results: dict[str, Computation] = {}

    def run(self, passes: Sequence[Pass], entry: Computation) -> Computation:
        for each in passes:
            start = time.perf_counter()
            if each.applies_to(entry) and not (each.is_idempotent and self._last_results.get(each.name) is entry):
                with stage(each.name):
                    entry = each.run(entry)
            if each.is_idempotent:
                self._last_results[each.name] = entry
            self._dump.write(f"{self._done}-{each.name}", entry, time.perf_counter() - start)
            if self._verifies:
                from hlow.ir.verifier import verify

                verify(entry)
            self._done += 1
        return entry
