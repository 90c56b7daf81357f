"""Bisection, for the first instruction at which a device's results part from the interpreter's."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from hlow.ir import Computation, Module, Node, Op, TupleShape, build
from hlow.ir.trees import Array, flatten, shape_of, unflatten
from hlow.tools.check.rounding import run_with_errors
from hlow.tools.check.tolerances import Comparison, describe_mismatch, excuse_rounding

Runner = Callable[[Sequence[Array]], list[Array]]

_MOST_ITERATIONS = 10_000  # searched for the first at which a loop's body differs


class Divergence(NamedTuple):
    node: Node
    difference: str
    within: tuple[str, ...] = ()


class Bisection:
    """`compile` takes a module, a device and options, and gives a function from arguments to results."""

    def __init__(self, compile: Callable[..., Runner], device: str | None, tolerance: float | None) -> None:
        self.compile = compile
        self.device = device
        self.tolerance = tolerance
        self.compiled: dict[Computation, list[Runner]] = {}  # a loop's body is compared at each iteration
        self.excused = 0  # elements that only rounding explained, in the latest comparison

    def differs(self, computation: Computation, arguments: Sequence[Array]) -> str | None:
        module = Module(computation.name, computation)
        if computation not in self.compiled or computation.effects:  # a random state must start afresh
            devices = self.device, "interpreter"
            self.compiled[computation] = [self.compile(module, each, matmul_precision="highest") for each in devices]
        results = []
        for got, wanted in zip(*(run(arguments) for run in self.compiled[computation])):
            if shape_of(got) != shape_of(wanted):
                return f"got {shape_of(got)}, expected {shape_of(wanted)}"
            results.append(Comparison(got, wanted, self.tolerance))
        self.excused = sum(int(each.wrong.sum()) for each in results)
        if self.tolerance is None:
            excuse_rounding(results, partial(run_with_errors, module, arguments))
        return next(filter(None, (describe_mismatch(each.wrong, each.got, each.wanted) for each in results)), None)

    def first_divergence(self, computation: Computation, arguments: Sequence[Array]) -> Divergence | None:
        """Bisect on how much of the computation runs. Unlike printing every value, that leaves most fusions be."""
        if not self.differs(computation, arguments):
            return None
        nodes = computation.nodes
        candidates = range(len(nodes) - 1)
        last = bisect_left(candidates, True, key=lambda i: bool(self.differs(_prefix(computation, i), arguments)))
        node = nodes[last]
        operands = self._interpreted(_returning(computation, last, node.operands))(arguments)
        for place, callee, values in self._calls(node, operands):
            if inner := self.first_divergence(callee, values):
                return inner._replace(within=(*inner.within, place))
        difference = self.differs(_prefix(computation, last), arguments) or self.differs(computation, arguments)
        return Divergence(node, difference or "")

    def _interpreted(self, computation: Computation) -> Runner:
        return self.compile(Module(computation.name, computation), "interpreter")

    def _calls(self, node: Node, operands: list[Array]) -> Iterator[tuple[str, Computation, list[Array]]]:
        """The computations that an instruction runs, each with the interpreter's arguments for it."""
        if node.op in (Op.CALL, Op.FUSION):
            for callee in node.callees:
                yield f"in {callee.name}, called{_at(node)}", callee, operands
        elif node.op is Op.CONDITIONAL:
            which, *states = unflatten(TupleShape(tuple(x.type for x in node.operands)), operands)
            chosen = int(not which) if which.dtype == bool else int(which)
            chosen = chosen if 0 <= chosen < len(states) else len(states) - 1
            branch = list(node.callees)[chosen]
            yield f"in branch {chosen} of the conditional{_at(node)}", branch, flatten(states[chosen])
        elif node.op is Op.WHILE:
            condition, body = map(self._interpreted, node.callees)
            for iteration in range(_MOST_ITERATIONS):
                if not condition(operands)[0]:
                    break
                yield f"in iteration {iteration} of the loop{_at(node)}", node.attrs["body"], operands
                operands = body(operands)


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


def _at(node: Node) -> str:
    return f" at line {node.span.line}" if node.span else ""
