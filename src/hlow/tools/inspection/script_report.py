"""A report of all the programs that a script compiled."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hlow.errors import counted
from hlow.ir.trees import Array
from hlow.tools.inspection import html_report
from hlow.tools.inspection.explain import Explanation
from hlow.tools.inspection.formatting import amount, duration, few, first_rows, places, printable, table
from hlow.tools.inspection.profile import Profile

_MOST_EXPLAINED = 3  # programs in the text; the data and the page have all


@dataclass
class Variant:
    """One compile of a function."""

    name: str
    defined_at: str
    arguments: list[str]  # each one's name and shape
    compile_seconds: float
    calls: int = 0
    seconds: float = 0
    explanation: Explanation | None = None
    totals: Array | None = None  # each step's runs and nanoseconds, over all calls

    @property
    def kernels(self) -> int:
        return sum(step.kind == "kernel" for step in self.explanation.steps) if self.explanation else 0

    def report(self) -> Explanation | Profile | None:
        if self.explanation is None or self.totals is None:
            return self.explanation
        return Profile(self.explanation, self.seconds / self.calls, self.totals, np.empty((0, 3)))


@dataclass
class _Function:
    name: str
    defined_at: str
    variants: list[Variant] = field(default_factory=list)

    def total(self, name: str) -> Any:
        return sum(getattr(variant, name) for variant in self.variants)

    def changes(self) -> list[list[str]]:
        """For each variant, the arguments that are not the same in all."""
        common = set.intersection(*(set(enumerate(variant.arguments)) for variant in self.variants))
        return [[x for i, x in enumerate(variant.arguments) if (i, x) not in common] for variant in self.variants]


class ScriptReport:
    """Print it, or take its `data()` or its `html()`. Unless it `is_timed`, it has no calls."""

    def __init__(self, script: str, variants: Sequence[Variant], *, is_timed: bool) -> None:
        self._script, self._is_timed = script, is_timed
        functions: dict[tuple[str, str], _Function] = {}
        for variant in variants:
            key = variant.name, variant.defined_at
            functions.setdefault(key, _Function(*key)).variants.append(variant)
        weight = "seconds" if is_timed else "kernels"
        self._functions = sorted(functions.values(), key=lambda function: -function.total(weight))
        self._variants = sorted(variants, key=lambda variant: -getattr(variant, weight))

    def data(self, *, for_page: bool = False) -> dict[str, Any]:
        measures = ["compile_seconds", *["calls", "seconds"] * self._is_timed]

        def described(variant: Variant, changed: list[str]) -> dict[str, Any]:
            report = variant.report()
            data = report.data() if report else None
            if for_page and data and variant.explanation:
                data |= html_report.details(variant.explanation.code)
            numbers = {name: getattr(variant, name) for name in measures}
            return {"arguments": variant.arguments, "changed": changed, **numbers, "report": data}

        programs = [
            {"name": function.name, "defined_at": function.defined_at, "recompiles": len(function.variants) - 1}
            | {name: function.total(name) for name in measures}
            | {"variants": list(map(described, function.variants, function.changes()))}
            for function in self._functions
        ]
        return {"script": self._script, "programs": programs}

    def html(self) -> str:
        return html_report.page(self.data(for_page=True))

    def __repr__(self) -> str:
        return "\n".join([*self._programs(), *self._recompiles(), *self._kernels()])

    def _programs(self) -> Iterator[str]:
        functions, total = self._functions, sum(variant.seconds for variant in self._variants)
        compiling = duration(sum(variant.compile_seconds for variant in self._variants))
        running = f", {duration(total)} running" * self._is_timed
        yield f"{printable(self._script)}: {counted(len(functions), 'program')}, {compiling} compiling{running}\n"

        def row(function: _Function) -> tuple[object, ...]:
            seconds, calls = function.total("seconds"), function.total("calls")
            times = duration(seconds), f"{seconds / (total or 1):.0%}", calls, duration(seconds / (calls or 1))
            compiles = duration(function.total("compile_seconds")), len(function.variants) - 1 or ""
            kernels = max(variant.kernels for variant in function.variants) or ""
            where = os.path.basename(function.defined_at)
            return function.name, *(times if self._is_timed else [""] * 4), *compiles, kernels, where

        heads = "program", ">time", ">share", ">calls", ">a call", ">compile", ">recompiled", ">kernels", "defined at"
        yield from first_rows(table(heads, map(row, functions)))

    def _recompiles(self) -> Iterator[str]:
        rows = []
        for function in sorted(self._functions, key=lambda function: -function.total("compile_seconds")):
            if len(function.variants) > 1:
                counts = Counter(few(changed, 3, ", ") or "the same shapes" for changed in function.changes())
                shapes = [f"{text} ({count} times)" if count > 1 else text for text, count in counts.items()]
                rows.append((function.name, len(function.variants), few(shapes, 4, " | ")))
        if rows:
            yield "\nRecompiled"
            yield from first_rows(table(("program", ">compiles", "for"), rows), 10)

    def _kernels(self) -> Iterator[str]:
        if not self._is_timed:
            yield from (f"\n{variant.explanation}" for variant in self._variants[:_MOST_EXPLAINED] if variant.kernels)
            return
        timed = [
            (timing, variant.name, step)
            for variant in self._variants
            if isinstance(report := variant.report(), Profile)
            for step, timing in zip(report.explanation.steps, report.timings)
        ]
        total = sum(variant.seconds for variant in self._variants) or 1
        rows = (
            (duration(x.seconds), f"{x.seconds / total:.0%}", x.runs, amount(x.bytes_per_second))
            + (amount(x.flops_per_second), f"{name} #{step.number}", step.emitter.partition(" (")[0])
            + (few(step.primitives or step.ops, 3), few(step.outputs, 1), places(step.sources))
            for x, name, step in sorted(timed, key=lambda each: -each[0].seconds)
        )
        heads = ">time", ">share", ">runs", ">B/s", ">FLOP/s", "kernel", "emitter", "ops", "outputs", "from"
        if timed:
            yield "\nKernels"
            yield from first_rows(table(heads, rows))
