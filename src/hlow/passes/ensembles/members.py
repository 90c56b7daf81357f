"""The proof that a loop's members never mix: follow one axis through every instruction, loop and branch inside it.

The axis spreads from operands to results and back, as a sharding does. What it never reaches is *shared*: the same for
all members. A constant, an iota or a broadcast along the axis stops it, since each user can take its own part of those.
So does a sum over the members that none of them goes on to use, since each tile can add up its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import field

from hlow.analysis.votes import votes_in
from hlow.ir import Computation, Node, Op
from hlow.ir.records import dataclass
from hlow.passes.ensembles.distribution import Distribution, stack_of
from hlow.passes.ensembles.ties import RESULT, Axis, Tie, summed_axes, tie_of

CONTROL = (Op.LOOP, Op.SWITCH)


class NotAnEnsembleError(Exception):
    """Its message says why, in the words that `explain` shows."""


class MixingError(NotAnEnsembleError):
    """The axis is not one of independent members."""


@dataclass(eq=False)
class Channel:
    """Values that control flow or a barrier makes one: from any of the `sources` to all of the `sinks`."""

    sources: list[tuple[Scope, Node]] = field(default_factory=list)
    sinks: list[tuple[Scope, Node]] = field(default_factory=list)


class Scope:
    """A computation, where one instruction calls it."""

    def __init__(self, computation: Computation) -> None:
        self.computation = computation
        self.channels: dict[Node, list[Channel]] = defaultdict(list)  # that each value is a source or a sink of
        self.sites: dict[Node, Site] = {}
        self.barriers: dict[Node, list[Channel]] = {}
        self.votes: set[Node] = set()  # the reductions by which a loop's condition asks whether any member goes on
        for node in computation.nodes:
            if node.op in CONTROL:
                site = self.sites[node] = Site(node)
                self._connect(node, node.operands, site.operands, site.results)
            elif node.op is Op.OPT_BARRIER:
                channels = self.barriers[node] = [Channel() for _ in node.operands[0].operands]
                self._connect(node, node.operands[0].operands, channels, channels)

    def _connect(self, node: Node, operands: tuple[Node, ...], given: list[Channel], taken: list[Channel]) -> None:
        for x, channel in zip(operands, given):
            self.feed(channel, x)
        for x in self.computation.users[node]:
            self.drain(taken[x.attrs["index"]], x)

    def feed(self, channel: Channel, x: Node) -> None:
        channel.sources.append((self, x))
        self.channels[x].append(channel)

    def drain(self, channel: Channel, x: Node) -> None:
        channel.sinks.append((self, x))
        self.channels[x].append(channel)


class Site:
    """A loop or a switch, with a channel for each operand and each result. A loop's first scope is its condition."""

    def __init__(self, node: Node) -> None:
        self.node, self.scopes = node, [Scope(callee) for callee in node.callees]
        self.operands, is_loop = [Channel() for _ in node.operands], node.op is Op.LOOP
        count = len(self.scopes[-1].computation.results)
        self.results = self.operands[:count] if is_loop else [Channel() for _ in range(count)]
        for scope in self.scopes:
            for channel, x in zip(self.operands[0 if is_loop else 1 :], scope.computation.parameters):
                scope.drain(channel, x)
        for scope in self.scopes[1 if is_loop else 0 :]:
            for channel, x in zip(self.results, scope.computation.results):
                scope.feed(channel, x)
        if is_loop:
            self.scopes[0].votes = set(votes_in(self.scopes[0].computation.root))

    def all_scopes(self) -> Iterator[Scope]:
        for scope in self.scopes:
            yield scope
            for site in scope.sites.values():
                yield from site.all_scopes()


def is_remade(node: Node, axis: Axis) -> bool:
    """Whether a value costs nothing to make for just some members."""
    return node.op in (Op.CONSTANT, Op.IOTA) or (node.op is Op.BROADCAST and axis.dim not in node.attrs["dimensions"])


class Members:
    """Where the members are, all through a loop. `find` raises MixingError if they mix."""

    def __init__(self, site: Site, count: int) -> None:
        self.site, self.count = site, count
        self.axes: dict[Channel | tuple[Scope, Node], Axis] = {}
        self.ties: dict[tuple[Scope, Node], Tie] = {}
        self.votes: dict[Scope, list[Node]] = defaultdict(list)  # those that are over the members
        self.sums: dict[Node, tuple[Axis | None, ...]] = {}  # over the members, in the body; and their operands' axes
        self._pending: list[Channel | tuple[Scope, Node]] = []

    def find(self, operands: dict[int, Axis]) -> None:
        for i, axis in operands.items():
            self._assign(self.site.operands[i], axis)
        while self._pending:
            each = self._pending.pop()
            if isinstance(each, Channel):
                self._visit_channel(each)
            else:
                self._visit(*each)
        if self.sums and self._uses_sums():
            raise _mixing(next(iter(self.sums)))

    def stacked_sums(self) -> list[int] | None:
        """The state in which the sums are stacked, if the loop does no more with them."""
        stacks = [i for x in self.sums if (i := stack_of(self.site.node, x)) is not None]
        return stacks if len(stacks) == len(self.sums) else None

    def _uses_sums(self) -> bool:
        tail = Distribution(self.site.node, cuts=self.sums).tail
        return any(x in self.sums or (self.site.scopes[-1], x) in self.axes for x in tail)

    def _assign(self, each: Channel | tuple[Scope, Node], axis: Axis) -> None:
        if each not in self.axes:
            self.axes[each] = axis
            self._pending.append(each)
        elif self.axes[each] != axis:
            raise MixingError("the members lie along two axes of one array")

    def _demand(self, scope: Scope, node: Node, axis: Axis) -> None:
        if not is_remade(node, axis):
            self._assign((scope, node), axis)

    def _visit_channel(self, channel: Channel) -> None:
        for sink in channel.sinks:
            self._assign(sink, self.axes[channel])
        for source in channel.sources:
            self._demand(*source, self.axes[channel])

    def _visit(self, scope: Scope, node: Node) -> None:
        axis, computation = self.axes[scope, node], scope.computation
        for channel in scope.channels.get(node, ()):
            self._assign(channel, axis)
        if node.op is not Op.PARAMETER and not is_from_channel(node):
            self._tie(scope, node, RESULT, axis)
        for user in dict.fromkeys(computation.users[node]):
            if user.op in CONTROL or user.op is Op.TUPLE:
                continue
            if user in scope.votes:
                self.votes[scope].append(user)
                continue
            for slot, x in enumerate(user.operands):
                if x is node:
                    self._tie(scope, user, slot, axis)

    def _tie(self, scope: Scope, node: Node, slot: int, axis: Axis) -> None:
        may_sum = scope is self.site.scopes[-1] and self.site.node.attrs["trip_count"] > 1 and slot != RESULT
        if tie := self.ties.get((scope, node)):
            if (*tie.operands, tie.result)[slot] != axis:
                raise _mixing(node)
            return
        if tie := tie_of(node, slot, axis, self.count):
            if scope is self.site.scopes[-1] and node in self.sums:
                raise _mixing(node)
            self.ties[scope, node], operands = tie, tie.operands
            self._assign((scope, node), tie.result)
        elif may_sum and (summed := summed_axes(node, slot, axis)) and self.sums.setdefault(node, summed) == summed:
            operands = summed
        else:
            raise _mixing(node)
        for x, wanted in zip(node.operands, operands):
            if wanted is not None:
                self._demand(scope, x, wanted)


def is_from_channel(node: Node) -> bool:
    return node.op is Op.GET_TUPLE_ELEMENT and node.operands[0].op in (*CONTROL, Op.OPT_BARRIER)


def _mixing(node: Node) -> MixingError:
    origin = node.origin
    place = f" at {origin.source_file.rpartition('/')[2]}:{origin.source_line}" if origin and origin.source_file else ""
    return MixingError(f"its {node.op}{place} mixes the members")
