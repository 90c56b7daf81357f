"""Whether an ensemble gains from tiles, and how many members a tile should have. It follows from shapes alone."""

from __future__ import annotations

import math

from hlow.analysis.cost_model import FREE, UNKNOWN_TRIPS, size_of
from hlow.analysis.heroes import MATMULS
from hlow.analysis.matmuls import MatMul
from hlow.indexing import maps
from hlow.indexing.rounding import ceil_div, power_above, round_up
from hlow.ir import Node, Op
from hlow.ir.records import NamedTuple
from hlow.passes.ensembles.distribution import Distribution
from hlow.passes.ensembles.members import CONTROL, Members, NotAnEnsembleError, Scope, Site
from hlow.passes.ensembles.ties import Axis

_IDLE = FREE | {Op.PARAMETER, Op.CONSTANT, Op.TUPLE, Op.GET_TUPLE_ELEMENT, Op.OPT_BARRIER}
_MADE_IN_TILE = (Op.BROADCAST, Op.TRANSPOSE)
_CACHED_BYTES = 1 << 20  # of an array that stays in the second-level cache from one tile to the next
_SHARED_CACHE_BYTES = 1 << 24  # of arrays that stay in the last-level cache, beside their copies
_HERO_COST = 16  # for each element of a sort, a solver and the like
_STATE_PER_OP = 8  # elements
_COPIED_PER_OP = 2  # elements, at most, that a tile takes in
_STACKING = 16  # the cost of a vector that goes to memory and comes back
_STRIDED_COPY = 64  # the cost of taking an element in and out, if it has a cache line to itself
_READING_WEIGHTS = 3  # the cost of an element of a matmul's shared operand, which each tile reads
_CACHED_WEIGHTS = 4096  # elements of such an operand, that stay in the first-level cache


class TilePolicy(NamedTuple):
    """What a back end says of its device. Costs are in vector instructions."""

    vector_bytes: int
    vectors: int  # that the average op should have in flight
    lone_vectors: int  # that one member's average op must fill, for a tile to be just that member
    least_cost: int  # of a loop that is worth tiling
    shareable_cost: int  # of a kernel that threads share well as it is
    enough_tiles: int  # for the threads
    most_bytes: int  # of stacked terms, or of all tiles' copies of the state that they share
    is_nested: bool = False  # whether the loop is in another


class Work:
    """What a loop does in all of its trips, in ops on one element."""

    def __init__(self, members: Members, policy: TilePolicy) -> None:
        self.members, self.policy = members, policy
        own = [x for scope, x in members.ties if x.op.elementwise and x.dtype.is_float]
        self.lanes = policy.vector_bytes // max([4, *(x.dtype.itemsize for x in own)])
        self.own = 0.0  # for each member
        self.masking = 0.0  # the part of that in selects, which around a sparse update will cost next to nothing
        self.shared = 0.0  # which each tile repeats
        self.cached = 0.0  # the part of that in reading small weights, which a lone member does by the vector
        self.chain = 0.0  # if every array of a member had one element
        self.heaviest = 0.0  # one instruction, once, for all members
        self.is_guess = False  # whether a loop's trips are unknown
        self._add_site(members.site, 1)
        loop, count = members.site.node, len(members.site.results)
        is_own = [x in members.axes for x in members.site.operands]
        self.taken = sum(x.shape.size for x, own in zip(loop.operands, is_own) if own) / members.count
        arrays = ((x, members.axes.get(each)) for x, each in zip(loop.operands, members.site.operands))
        strided = [x for x, axis in arrays if axis and _is_strided(x, axis, self.lanes)]
        self.strided = sum(x.shape.size for x in strided)
        distant = [x.shape for x in strided if x.op not in _MADE_IN_TILE and x.shape.nbytes > _CACHED_BYTES]
        self.runs = sum(x.size for x in distant) / members.count  # that a tile takes, each from a place of its own
        self.is_from_memory = sum(x.nbytes for x in distant) > _SHARED_CACHE_BYTES
        self.repeated_bytes = sum(x.shape.nbytes for x, own in zip(loop.operands[:count], is_own) if not own)
        if members.sums and members.stacked_sums() is None:
            self.repeated_bytes += Distribution(loop, cuts=members.sums).nbytes
        self.stacking = _STACKING * self.lanes * self.repeated_bytes / policy.vector_bytes
        self.shared += self.stacking

    def _add_site(self, site: Site, times: float) -> None:
        self.is_guess |= site.node.attrs.get("trip_count", 0) < 0
        for scope in site.scopes:
            for node in scope.computation.nodes:
                if node in scope.sites:
                    self._add_site(scope.sites[node], times * _runs(site.node))
                elif node.op not in _IDLE:
                    self._add(scope, node, times * _runs(site.node))

    def _add(self, scope: Scope, node: Node, times: float) -> None:
        cost, elements = _cost_of(node)
        if (tie := self.members.ties.get((scope, node))) or node in self.members.sums:
            self.own += times * cost * elements / self.members.count
            self.masking += times * cost * elements / self.members.count if node.op is Op.SELECT else 0
            self.chain += times * cost
            self.heaviest = max(self.heaviest, cost * elements)
            if tie and node.op in MATMULS:
                weights = sum(x.shape.size for x, axis in zip(node.operands, tie.operands) if axis is None)
                self.shared += times * _READING_WEIGHTS * weights
                self.cached += times * _READING_WEIGHTS * weights if weights <= _CACHED_WEIGHTS else 0
        elif node not in self.members.votes.get(scope, ()):
            self.shared += times * cost * elements

    def tile_size(self) -> int:
        """The fewest members that keep the lanes full and dwarf the shared work, if that leaves two tiles."""
        policy, count, lanes = self.policy, self.members.count, self.lanes
        if self.own * count <= policy.least_cost * lanes:
            raise NotAnEnsembleError("it has too little work")
        if self._fills_lanes_alone() and self.own * count >= _STRIDED_COPY * self.strided:
            size = 1
        else:
            vectors = policy.vectors / (2 if self.members.votes else 1)  # a tile runs as long as its slowest member
            waiting = 2 * _STRIDED_COPY * lanes * self.runs
            least = max(vectors * lanes * self.chain, policy.vectors * max(self.shared, waiting)) / self.own
            tiles = max(2, ceil_div(count, max(lanes, power_above(max(1, int(least))))))
            size = min(count, round_up(ceil_div(count, tiles), lanes))
        if size < (least := ceil_div(count, self._most_tiles)):
            size = min(count, round_up(least, lanes))
        if why := self._objection(size):
            raise NotAnEnsembleError(why)
        return size

    def _fills_lanes_alone(self) -> bool:
        """Less will do if all the members fit in one vector, since that would leave the other threads idle."""
        vectors, shared = self.policy.lone_vectors, self.shared
        if self.members.count <= self.lanes:
            vectors, shared = vectors // 2, shared - self.cached
        return self.own - self.masking >= vectors * self.lanes * self.chain + self.policy.vectors * shared

    @property
    def _most_tiles(self) -> int:
        return max(1, self.policy.most_bytes // max(1, self.repeated_bytes))

    def outweighs_state(self) -> bool:
        """Whether copying the state in and out on every trip would cost little beside the trips themselves."""
        state = sum(x.size for x in self.members.site.node.type.leaves())
        return state <= _STATE_PER_OP * self.members.count * self.own / UNKNOWN_TRIPS

    def suits(self, size: int) -> bool:
        return not self._objection(size)

    def _objection(self, size: int) -> str:
        policy, count = self.policy, self.members.count
        if size == count < self.lanes:
            return "it has too few members"
        shared = self.shared - self.cached if size == 1 else self.shared
        if shared > self.own * size and (size < count or shared > self.own * size * policy.vectors):
            return "most of its work is shared by all the members"
        is_costly = size < count and self.stacking * policy.vectors > self.own * size
        if is_costly or self.repeated_bytes * ceil_div(count, size) > policy.most_bytes:
            return "each tile would need its own copy of too much shared state"
        # With unknown trips, one copy in a call is a small stake.
        if self.taken > _COPIED_PER_OP * self.own and (policy.is_nested or not self.is_guess):
            return "it touches too little of its members' arrays to repay copying them"
        if self.is_from_memory and self.own < _STRIDED_COPY * self.runs:  # more threads do not speed up memory
            return "its members are columns of large arrays, which would take longer to copy than to compute"
        is_shareable = self.heaviest >= policy.shareable_cost * self.lanes and not self.members.votes
        if is_shareable and count < size * policy.enough_tiles:
            return "it has few members, and kernels that are large enough to share among threads"
        return ""


def frees_trips(distribution: Distribution, policy: TilePolicy) -> bool:
    """Whether the first loop would be worth running in parallel, and dwarf the second."""
    body, tail, trips = distribution.body, distribution.tail, distribution.trips
    if not any(x.op is Op.LOOP and x not in tail for x in body.nodes) or distribution.nbytes > policy.most_bytes:
        return False
    first = sum(_total_cost(x) for x in body.nodes if x not in tail)
    second = sum(map(_total_cost, tail)) + _STACKING * sum(x.shape.size for x in distribution.terms)
    return bool(trips * first > policy.least_cost * policy.vectors and first > policy.vectors * second)


def _is_strided(x: Node, axis: Axis, lanes: int) -> bool:
    """Whether one member's elements lie apart, in short runs."""
    return math.prod(x.dims[: axis.dim]) > 1 and axis.minor * math.prod(x.dims[axis.dim + 1 :]) < lanes


def _total_cost(node: Node) -> float:
    if node.op in CONTROL:
        return _runs(node) * sum(_total_cost(x) for callee in node.callees for x in callee.nodes)
    return 0 if node.op in _IDLE else math.prod(_cost_of(node))


def _runs(control: Node) -> float:
    """How often each of its computations runs."""
    trips: float = control.attrs.get("trip_count", 1 / len(list(control.callees)))
    return UNKNOWN_TRIPS if trips < 0 else trips


def _cost_of(node: Node) -> tuple[int, int]:
    """The cost of an element, and how many there are."""
    if node.op in MATMULS:
        return 1, size_of(node) * MatMul.of(node).depth
    if node.op in maps.REDUCTIONS:
        return 1, size_of(node) * math.prod(maps.reduced_sizes(node))
    if node.op is Op.DYNAMIC_UPDATE_SLICE:
        return 1, node.operands[1].shape.size
    if node.op is Op.SCATTER:
        return Op.GATHER.row.cost, node.operands[-1].shape.size
    return node.op.row.cost or (0 if node.op.elementwise else _HERO_COST), size_of(node)
