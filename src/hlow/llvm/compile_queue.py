"""Parallel code generation: threads compile batches of functions, even while later ones are still being written."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress

from hlow.ir.records import dataclass
from hlow.llvm.machine_code import emit_object
from hlow.llvm.splitting import Function, balanced, cost_of, entities_of, inlined_in, submodule, survey
from hlow.llvm.target import Target
from hlow.system.background import in_background
from hlow.system.resources import usable_threads

_MOST_THREADS = 16
_FULL_BATCH = 350  # lines, beside which a module's own cost is small
_LEAST_COLD = 20  # less costs no more among optimised functions than a module of its own would


@dataclass
class Batch:
    functions: Sequence[Function]
    text: str
    optimise: bool
    object_file: bytes = b""


class CompileQueue:
    """It compiles functions of a module that starts with `head`. `entities` may grow meanwhile."""

    def __init__(self, target: Target, head: str, entities: Mapping[str, str], *, optimise: bool, is_weak: bool):
        self._target, self._head, self._entities = target, head, entities
        self._optimise, self._is_weak = optimise, is_weak
        self._threads = min(usable_threads(), _MOST_THREADS)
        self._hot: list[Function] = []
        self._cold: list[Function] = []
        self._batches: list[Batch] = []
        self._waiting: deque[Batch] = deque()
        self._workers: list[Future[None]] = []
        self._joins = ExitStack()

    @contextmanager
    def running(self) -> Iterator[None]:
        """No thread outlasts the block. After an error or Ctrl-C, they finish only the batches that they have begun."""
        with self._joins:
            try:
                yield
            finally:
                self._waiting.clear()

    def add(self, function: Function) -> None:
        (self._cold if function.is_cold else self._hot).append(function)

    def start_full_batches(self) -> None:
        for functions in self._hot, self._cold:
            if cost_of(functions) >= _FULL_BATCH:
                first = -1 if functions[-1].cost >= _FULL_BATCH else 0  # a long one is apt to finish last as it is
                self._waiting.append(self._batch(functions[first:]))
                del functions[first:]
                # As many as there are cores, beside this thread: a worker spends half its time waiting for the GIL.
                self._hire(1, self._threads if self._threads > 1 else 0)

    def finish(self) -> list[Batch]:
        """Compile the rest, on this thread too."""
        hot, cold = self._hot, self._cold
        if hot and cost_of(cold) < _LEAST_COLD and not any(map(self._has_floats, cold)):
            hot, cold = hot + cold, []
        idle = self._threads - len(self._waiting)
        rest = [self._batch(part) for part in (*balanced(hot, idle), *balanced(cold, idle))]
        with suppress(IndexError):
            while True:
                rest.append(self._waiting.pop())
        self._waiting.extend(sorted(rest, key=lambda batch: -cost_of(batch.functions)))
        self._hire(len(rest) - 1, self._threads - 1)
        self._work()
        self._joins.close()
        return self._batches

    def _has_floats(self, function: Function) -> bool:
        """Which of two NaNs a sum gives is up to the register allocator. That must not hang on a function's batch."""
        text = self._entities[function.symbol]
        return "float" in text or "double" in text

    def _batch(self, functions: Sequence[Function]) -> Batch:
        text = submodule(self._head, functions, self._entities, is_weak=self._is_weak)
        self._batches.append(Batch(functions, text, self._optimise and not all(x.is_cold for x in functions)))
        return self._batches[-1]

    def _hire(self, wanted: int, most: int) -> None:
        self._workers = [worker for worker in self._workers if not worker.done()]
        for _ in range(min(wanted, most - len(self._workers))):
            self._workers.append(self._joins.enter_context(in_background(self._work)))

    def _work(self) -> None:
        while True:
            try:
                batch = self._waiting.popleft()
            except IndexError:
                return
            batch.object_file, batch.text = emit_object(batch.text, self._target, optimise=batch.optimise), ""


def object_files(text: str, target: Target, *, optimise: bool = True) -> list[bytes]:
    """Compile a whole module's text."""
    head, entities = entities_of(text) or ("", {})
    inlined = inlined_in(text)
    placed = dict.fromkeys(s for s, entity in entities.items() if entity.startswith("define") and s not in inlined)
    if len(placed) < 2:
        return [emit_object(text, target, optimise=optimise)]
    queue = CompileQueue(target, head, entities, optimise=optimise, is_weak=False)
    with queue.running():
        for symbol in placed:
            queue.add(survey(symbol, entities, placed))
        return [batch.object_file for batch in queue.finish()]
