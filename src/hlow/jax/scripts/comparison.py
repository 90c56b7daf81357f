"""Comparing each program's first call with XLA's. The script only ever gets hlow's results."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from hlow.ir import Op
from hlow.ir.trees import Array
from hlow.jax.scripts.callback_tape import CallbackTape
from hlow.jax.watching import Call, Program, Watcher
from hlow.runtime.devices import backend_of
from hlow.system.compiling import compiling
from hlow.tools.check.arbitration import arbitrate
from hlow.tools.check.rounding import run_with_errors
from hlow.tools.check.script_report import Finding
from hlow.tools.inspection.roofline import quickest, timed

_LONG_CALL_SECONDS = 1  # beyond which a call is timed only once
_INTERPRETER_SECONDS = 60  # for each program


class Comparer(Watcher):
    sees_calls = needs_xla = True

    def __init__(self, tolerance: float | None) -> None:
        self.findings: list[Finding] = []
        self._tolerance = tolerance
        self._of: weakref.WeakKeyDictionary[Program, Finding] = weakref.WeakKeyDictionary()
        self._uncalled: weakref.WeakKeyDictionary[Program, bool] = weakref.WeakKeyDictionary()

    def add(self, program: Program) -> None:
        finding = Finding(program.name, program.lowering.defined_at, program.arguments, program.compile_seconds)
        if obstacle := _obstacle(program):
            finding.detail = obstacle
        else:
            self._uncalled[program] = True
        self._of[program] = finding
        self.findings.append(finding)

    @contextmanager
    def around(self, program: Program, call: Call) -> Iterator[None]:
        finding = self._of[program]
        finding.calls += call.is_first_device
        if not self._uncalled.pop(program, False):
            yield
            return
        arguments = list(map(np.array, call.arguments()))  # before any is donated
        tape = CallbackTape(program.lowered.callbacks)
        finding.detail = "its first call did not finish"
        with tape.spliced():
            yield
            finding.detail = "the comparison was interrupted"
            try:
                self._compare(finding, program, call, arguments, tape)
            except Exception as error:  # it is not the script's
                finding.detail = f"the comparison failed: {_first_line(error)}"
        program.lowering = program.lowering._replace(for_xla=None)

    def _compare(
        self, finding: Finding, program: Program, call: Call, arguments: list[Array], tape: CallbackTape
    ) -> None:
        from hlow.jax.internals.xla_cpu import XlaProgram, dispatch_seconds

        ours = [*map(np.asarray, call.results()), *tape.operands]
        lowered, start = program.lowered, time.perf_counter()
        try:
            xla = XlaProgram(program.lowering.for_xla.module, lowered.arguments, lowered.results, tape.players)
            finding.xla_compile_seconds = time.perf_counter() - start
            tape.rewind()
            results, xla_seconds = xla.run(arguments)
        except RuntimeError as error:
            finding.detail = f"XLA cannot run it: {_first_line(error)}"
            return
        theirs = [*results, *tape.operands]
        if len(ours) != len(theirs):
            finding.detail = "XLA calls its callbacks less often, so their results cannot be replayed"
            return

        def again(run: Callable[[], float]) -> float:
            tape.rewind()
            return run()

        finding.seconds, finding.xla_seconds = (call.end - call.start) / 1e9, xla_seconds
        if finding.seconds < _LONG_CALL_SECONDS or tape.was_used:
            finding.seconds = quickest(partial(again, _timer(program, arguments)))
        if xla_seconds < _LONG_CALL_SECONDS:
            finding.xla_seconds = quickest(partial(again, lambda: xla.run(arguments)[1]))
        finding.xla_seconds = max(finding.xla_seconds - dispatch_seconds(), 0)
        deadline = time.monotonic() + _INTERPRETER_SECONDS

        def interpret(seed: int | None) -> list[Array]:
            tape.rewind()
            return [*run_with_errors(lowered.module, arguments, seed, deadline), *tape.operands]

        names = [f"result {i}" if i < len(results) else "a callback's operand" for i in range(len(ours))]
        finding.verdict, finding.detail = arbitrate(names, ours, theirs, interpret, self._tolerance)


def _obstacle(program: Program) -> str:
    """Why it cannot be compared, if it cannot."""
    lowered, for_xla = program.lowered, program.lowering.for_xla
    if len(program.devices) > 1:
        return "it runs on several devices"
    if for_xla is None:
        return "it was not lowered by JAX in this process"
    if isinstance(for_xla, Exception):
        return f"JAX cannot lower it for XLA: {_first_line(for_xla)}"
    for node in (node for computation in lowered.module.computations() for node in computation.nodes):
        target = node.attrs["custom_call_target"] if node.op is Op.CUSTOM_CALL else lowered.callback_target
        if target == f"buffer_{lowered.callback_target}":
            return "a buffer callback cannot be replayed"
        if target != lowered.callback_target and node.has_effects:
            return f"the side effects of the custom call {target} must not happen twice"
        if node.op is not Op.CUSTOM_CALL and node.op.row.effect:
            return f"it has a stateful op, {node.op}"
    return ""


def _timer(program: Program, arguments: Sequence[Array]) -> Callable[[], float]:
    """It times a call with its arguments already on the device, as XLA's are."""
    with compiling():
        run, device = replace(program.build).load().run, program.devices[0]

    def finish(*placed: Array) -> None:
        for result in run(*placed):
            if not isinstance(result, np.ndarray):
                result.block_until_ready()

    return lambda: timed(finish, *[backend_of(device).put(x, device) for x in arguments])


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
