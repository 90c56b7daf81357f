"""Running a program on a device and on the interpreter, and finding where the two part."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import hlow
from hlow.cli.arrays import Array
from hlow.cli.output import shape_of, show_notice, show_verdict, widened
from hlow.cli.rounding import run_with_errors
from hlow.ir import Computation, DType, Module, Node, Op, TupleShape, build
from hlow.ir.trees import flatten, unflatten

Runner = Callable[[Sequence[Array]], list[Array]]

_TOLERANCES = {DType.F32: 1e-4, DType.F64: 1e-9}
_TRIALS = 12  # runs with other roundings, at most
_MOST_ITERATIONS = 10_000  # searched for the first at which a loop's body differs


def execute(module: Module, arguments: Sequence[Array], device: str | None) -> list[Array]:
    return _compiled(module, device)(arguments)


def _compiled(module: Module, device: str | None, **options: Any) -> Runner:
    run = hlow.compile(module, device=device, **options)
    run.infeed.close()  # nothing here would ever feed it
    return lambda arguments: [np.asarray(result) for result in run(*arguments)]


def describe_mismatch(wrong: Array, got: Array, wanted: Array) -> str | None:
    """Say how many elements are `wrong`, and show the first."""
    if not wrong.any():
        return None
    index = tuple(np.argwhere(wrong)[0].tolist())
    where = f"{wrong.sum()} of {wrong.size} elements differ; at {list(index)}, " if wrong.ndim else ""
    return f"{where}got {widened(got)[index]!s}, expected {widened(wanted)[index]!s}"


def further_than(got: Array, wanted: Array, allowed: Any) -> Array:
    """Where either part of a number is off by more than `allowed`. NaN matches NaN, and an infinity only itself."""
    if got.dtype.kind == "c":
        return np.asarray(further_than(got.real, wanted.real, allowed) | further_than(got.imag, wanted.imag, allowed))
    if not shape_of(got).dtype.is_float:
        return np.asarray(got != wanted)
    with np.errstate(all="ignore"):
        x, y = got.astype(np.float64), wanted.astype(np.float64)
        return np.asarray(~((x == y) | (np.isnan(x) & np.isnan(y)) | (np.isfinite(x - y) & (abs(x - y) <= allowed))))


def _allowance(wanted: Array, tolerance: float | None) -> Any:
    dtype = shape_of(wanted).dtype.real
    if not dtype.is_float:
        return 0
    # A sum that cancels is accurate only relative to its terms, for which the typical element stands in.
    with np.errstate(all="ignore"):
        sizes = np.nan_to_num(np.abs(widened(wanted)).astype(np.float64), posinf=0)
        relative = _TOLERANCES.get(dtype, 2 * float(dtype.finfo.eps)) if tolerance is None else tolerance
        return relative * np.maximum(sizes, np.median(sizes) if sizes.size else 0)


class _Comparison:
    """One result from both devices, and the elements of it that are `wrong`."""

    def __init__(self, got: Array, wanted: Array, tolerance: float | None) -> None:
        self.got, self.wanted, self.allowed = got, wanted, _allowance(wanted, tolerance)
        self.wrong = further_than(got, wanted, self.allowed)

    def excuse(self, trial: Array) -> None:
        """Pass what agrees with another rounding of the result, or is off by no more than twice as much as that."""
        if trial.shape != self.wanted.shape:
            return
        spread: Any = 0
        if shape_of(trial).dtype.real.is_float:
            with np.errstate(all="ignore"):
                spread = np.nan_to_num(abs(widened(trial) - widened(self.wanted)), posinf=0).astype(np.float64)
        is_beyond_spread = further_than(self.got, self.wanted, self.allowed + 2 * spread)
        self.wrong = np.asarray(self.wrong & is_beyond_spread & further_than(self.got, trial, self.allowed))


class Fault(NamedTuple):
    node: Node
    difference: str
    within: tuple[str, ...] = ()


class _Search:
    def __init__(self, device: str | None, tolerance: float | None) -> None:
        self.device = device
        self.tolerance = tolerance
        self.compiled: dict[Computation, list[Runner]] = {}  # a loop's body is compared at each iteration
        self.excused = 0  # elements that only rounding explained, in the latest comparison

    def differs(self, computation: Computation, arguments: Sequence[Array]) -> str | None:
        module = Module(computation.name, computation)
        if computation not in self.compiled or computation.effects:  # a random state must start afresh
            devices = self.device, "interpreter"
            self.compiled[computation] = [_compiled(module, each, matmul_precision="highest") for each in devices]
        results = []
        for got, wanted in zip(*(run(arguments) for run in self.compiled[computation])):
            if shape_of(got) != shape_of(wanted):
                return f"got {shape_of(got)}, expected {shape_of(wanted)}"
            results.append(_Comparison(got, wanted, self.tolerance))
        self.excused = sum(int(each.wrong.sum()) for each in results)
        for seed in range(_TRIALS if self.tolerance is None else 0):
            if any(each.wrong.any() for each in results):
                for each, trial in zip(results, run_with_errors(module, arguments, seed)):
                    each.excuse(trial)
        return next(filter(None, (describe_mismatch(each.wrong, each.got, each.wanted) for each in results)), None)

    def first_fault(self, computation: Computation, arguments: Sequence[Array]) -> Fault | None:
        """Bisect on how much of the computation runs. Unlike printing every value, that leaves most fusions be."""
        if not self.differs(computation, arguments):
            return None
        nodes = computation.nodes
        last = bisect_left(
            range(len(nodes) - 1), True, key=lambda i: bool(self.differs(_prefix(computation, i), arguments))
        )
        node = nodes[last]
        operands = execute(Module("operands", _returning(computation, last, node.operands)), arguments, "interpreter")
        for place, callee, values in _calls(node, operands):
            if inner := self.first_fault(callee, values):
                return inner._replace(within=(*inner.within, place))
        return Fault(
            node, self.differs(_prefix(computation, last), arguments) or self.differs(computation, arguments) or ""
        )


def _returning(computation: Computation, count: int, results: Sequence[Node]) -> Computation:
    """The first `count` instructions, with other results."""
    effects = [node for node in computation.nodes[:count] if node.has_effects]
    return Computation(computation.name, computation.parameters, build.tuple_of(results), effects)


def _prefix(computation: Computation, last: int) -> Computation:
    """The instructions up to `last`, returning each value that those after them need."""
    done, users = computation.nodes[: last + 1], computation.users
    later = set(computation.nodes[last + 1 :])
    needed = [node for node in reversed(done) if node is computation.root or not later.isdisjoint(users[node])]
    return _returning(computation, last + 1, [node for node in needed if node.op not in (Op.PARAMETER, Op.CONSTANT)])


def _calls(node: Node, operands: list[Array]) -> Iterator[tuple[str, Computation, list[Array]]]:
    """The computations that an instruction runs, each with the interpreter's arguments for it."""
    if node.op in (Op.CALL, Op.FUSION):
        yield from ((f"in {callee.name}, called{_at(node)}", callee, operands) for callee in node.callees)
    elif node.op is Op.CONDITIONAL:
        which, *states = unflatten(TupleShape(tuple(x.type for x in node.operands)), operands)
        chosen = int(not which) if which.dtype == bool else int(which)
        chosen = chosen if 0 <= chosen < len(states) else len(states) - 1
        yield f"in branch {chosen} of the conditional{_at(node)}", list(node.callees)[chosen], flatten(states[chosen])
    elif node.op is Op.WHILE:
        condition, body = (hlow.compile(Module(callee.name, callee), device="interpreter") for callee in node.callees)
        for iteration in range(_MOST_ITERATIONS):
            if not condition(*operands)[0]:
                break
            yield f"in iteration {iteration} of the loop{_at(node)}", node.attrs["body"], operands
            operands = list(body(*operands))


def _at(node: Node) -> str:
    return f" at line {node.span.line}" if node.span else ""


def check(module: Module, arguments: Sequence[Array], device: str | None, tolerance: float | None) -> bool:
    search = _Search(device, tolerance)
    fault = search.first_fault(module.entry, arguments)
    if fault is None:
        if search.excused:
            elements = f"{search.excused} element{'s' * (search.excused > 1)}"
            show_notice(f"rounding alone explains {elements} beyond the tolerance; --tolerance T allows no such excuse")
        show_verdict(f"ok: every result of {module.name} agrees with the interpreter's")
        return True
    node = fault.node
    name = f"%{node.origin.name} = " if node.origin and node.origin.name else ""
    message = f"{name}{node.type} {node.op} is the first instruction to differ from the interpreter"
    notes = [fault.difference, *fault.within]
    if node.origin and node.origin.source_file:
        notes.append(f"from {node.origin.source_file}:{node.origin.source_line}")
    show_verdict("\n".join([node.span.render(message) if node.span else f"error: {message}", *notes]))
    return False
