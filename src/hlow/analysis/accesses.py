"""What a fusion reads, and where: its indexing maps, composed from the results back to the parameters."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import field
from functools import lru_cache

from hlow.analysis.matmuls import Dot
from hlow.indexing import maps
from hlow.indexing.algebra import Index, MultiIndex, Var, linearize
from hlow.indexing.memo import memoised_by_terms
from hlow.ir import Computation, Dims, Node, Op
from hlow.ir.cached import cached
from hlow.ir.records import NamedTuple, dataclass


def fresh_index(dims: Iterable[int]) -> MultiIndex:
    """A new variable for each axis."""
    return tuple([Var(0, size - 1).index for size in dims])


@lru_cache(maxsize=1024)
def loop_index(dims: Dims) -> MultiIndex:
    """The index of a kernel's own loops. Kernels of one shape share it, and so the work on the indices made from it."""
    return fresh_index(dims)


class ReductionVar(Var):
    """The counter of a loop inside one element: along a reduced or contracted axis."""

    __slots__ = ()


def fresh_reduction_index(sizes: Iterable[int]) -> MultiIndex:
    return tuple([ReductionVar(0, size - 1).index for size in sizes])


@memoised_by_terms
def repeats(indices: Sequence[Index]) -> int:
    """How many times the inner loops that these indices depend on go round."""
    counters = {var for index in indices for var in index.variables if isinstance(var, ReductionVar)}
    return math.prod(var.high + 1 for var in counters)


class Reader:
    """Follows instructions to their operands with no code emitted. An index read from memory is a variable."""

    def __init__(self) -> None:
        self.looked_up: dict[tuple[Node, MultiIndex, int], Index] = {}
        self.lookups: list[maps.Choice] = []

    def lookup(self, node: Node, at: MultiIndex, limit: int) -> Index:
        self.lookups.append(maps.Choice(node, at))
        if (node, at, limit) not in self.looked_up:
            self.looked_up[node, at, limit] = Var(0, limit, [var for index in at for var in index.variables]).index
        return self.looked_up[node, at, limit]

    def reads(self, node: Node, at: MultiIndex, counters: MultiIndex | None = None) -> list[maps.Choice]:
        """Each element that the one at `at` may need. `counters` are those of a reduction's loops."""
        self.lookups = []
        if node.op.elementwise or node.op is Op.GET_TUPLE_ELEMENT:
            return [maps.Choice(x, at) for x in node.operands]
        if node.op in maps.MOVES:
            found = [maps.Choice(node.operands[0], maps.moved(node, at, self.lookup))]
        elif node.op in maps.CHOICES:
            found = maps.choices(node, at, self.lookup)
        elif node.op in maps.REDUCTIONS:
            count = len(node.operands) // 2
            if counters is None:
                counters = fresh_reduction_index(maps.reduced_sizes(node))
            first = maps.reduced(node, at, counters)
            found = [first._replace(operand=x) for x in node.operands[:count]] if first else []
            found += [maps.Choice(x, ()) for x in node.operands[count:]]
        elif node.op is Op.DOT:
            found = _dot_reads(node, at)
        else:
            found = [maps.Choice(x, fresh_reduction_index(x.dims)) for x in node.operands]
        return found + self.lookups

    def updated(self, node: Node, at: MultiIndex) -> tuple[MultiIndex, list[maps.Choice]]:
        """Where a dynamic-update-slice writes the element of its update at `at`, and what it reads to do so."""
        self.lookups = []
        return maps.updated(node, at, self.lookup), [maps.Choice(node.operands[1], at), *self.lookups]


def _dot_reads(node: Node, at: MultiIndex) -> list[maps.Choice]:
    dot = Dot(node)
    batch, counters = len(dot.lhs.batch), fresh_reduction_index(dot.lhs.sizes(dot.lhs.contracting))
    free, found = iter(at[batch:]), []
    for x in (dot.lhs, dot.rhs):
        index = dict(zip(x.batch + x.contracting, at[:batch] + counters)) | {d: next(free) for d in x.free}
        found.append(maps.Choice(x.node, tuple([index[d] for d in sorted(index)])))
    return found


class Access(NamedTuple):
    parameter: Node
    offset: Index  # in elements


@dataclass
class Accesses:
    """What it takes to compute some elements of a fusion."""

    loads: list[Access] = field(default_factory=list)
    bounds: list[maps.Bound] = field(default_factory=list)  # tested by pads, concatenations and windows
    iotas: list[Index] = field(default_factory=list)
    work: float = 0  # the cost of the ops, inner loops included
    size: int = 0  # the cost of the ops as written, which is what compiling them takes

    @cached
    def offsets(self) -> Counter[Index]:
        """How many loads there are at each."""
        return Counter([load.offset for load in self.loads])

    def indices(self) -> list[Index]:
        return [*self.offsets] + [bound.value for bound in self.bounds] + self.iotas


def trace(
    fusion: Computation,
    wanted: Iterable[maps.Choice],
    reader: Reader | None = None,
    counters: Callable[[Node], MultiIndex | None] = lambda _: None,
) -> Accesses:
    """Follow some elements back to the fusion's parameters. `counters` may give those of a reduction's loops."""
    reader, found = reader or Reader(), Accesses()
    wanted_at: dict[Node, dict[MultiIndex, None]] = {node: {} for node in fusion.nodes}
    for choice in wanted:
        wanted_at[choice.operand][choice.at] = None
    for node in reversed(fusion.nodes):
        if node.op.elementwise:
            indices, cost = wanted_at[node], node.op.row.cost
            for operand in node.operands:
                wanted_at[operand].update(indices)
            found.size += cost * len(indices)
            found.work += cost * sum(map(repeats, indices))
            continue
        for at in wanted_at[node]:
            if node.op is Op.PARAMETER:
                found.loads.append(Access(node, linearize(at, node.dims)))
                continue
            if node.op is Op.IOTA:
                found.iotas.append(at[node.attrs["iota_dimension"]])
            cost, trips = node.op.row.cost, 1
            if node.op in maps.REDUCTIONS:
                cost = sum(x.op.row.cost for x in node.attrs["to_apply"].nodes)
                trips = math.prod(maps.reduced_sizes(node))
            if cost:
                found.size += cost
                found.work += cost * trips * repeats(at)
            for operand, index, bounds in reader.reads(node, at, counters(node)):
                wanted_at[operand][index] = None
                found.bounds += bounds
    return found


def results_at(fusion: Computation, at: MultiIndex, dims: Dims) -> list[maps.Choice]:
    """The element of each result that is at the same offset as `at` is within `dims`."""
    return [maps.Choice(result, maps.reshaped(at, dims, result.dims)) for result in fusion.results]


def reads_only_at(loads: Sequence[Access], parameter: Node, offset: Index) -> bool:
    return all(load.offset == offset for load in loads if load.parameter is parameter)
