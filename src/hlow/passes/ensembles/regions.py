"""The region that a tile goes through: an ensemble's loop, and whatever before or after it keeps the members apart.

So what `vmap` transposes around a scan is transposed tile by tile, and what a gradient's first loop saves for its
second never exists whole.
"""

from __future__ import annotations

from collections.abc import Callable

from hlow.indexing import maps
from hlow.ir import Computation, Node, Op
from hlow.passes.ensembles.members import Members, is_remade
from hlow.passes.ensembles.ties import RESULT, Axis, Tie, tie_of

_LIGHT = {op for op in Op if op.elementwise} | maps.MOVES | maps.CHOICES | maps.REDUCTIONS | {Op.GET_TUPLE_ELEMENT}


class Region:
    def __init__(
        self, computation: Computation, first: Members, prove: Callable[[Node, dict[int, Axis]], Members | None]
    ):
        """`prove` finds the members in a later loop, given those of some of its operands."""
        self.computation, self.count, self.first = computation, first.count, first.site.node
        self.loops: dict[Node, Members] = {}
        self.ties: dict[Node, Tie] = {}
        self.axes: dict[Node, Axis] = {}
        self.inside: set[Node] = set()
        self.partial: set[Node] = set()  # results of which each tile has one term
        self._add_loop(first)
        self._add_consumers(prove)
        self._drop_idle_consumers()
        self._add_producers()

    @property
    def nodes(self) -> list[Node]:
        return [node for node in self.computation.nodes if node in self.inside]

    def exports(self) -> list[Node]:
        return [node for node in self.nodes if not self.inside.issuperset(self.computation.users[node])]

    def _add_loop(self, members: Members) -> None:
        loop = members.site.node
        self.loops[loop] = members
        self.inside.update([loop, *self.computation.users[loop]])
        for x in self.computation.users[loop]:
            if axis := members.axes.get(members.site.results[x.attrs["index"]]):
                self.axes[x] = axis
            elif x.attrs["index"] in (members.stacked_sums() or ()):
                self.partial.add(x)

    def _add(self, node: Node, tie: Tie) -> None:
        self.inside.add(node)
        self.ties[node], self.axes[node] = tie, tie.result

    def _add_consumers(self, prove: Callable[[Node, dict[int, Axis]], Members | None]) -> None:
        later: set[Node] = set()  # what needs the whole region to have ended
        for node in self.computation.nodes:
            if node in self.inside or all(x not in self.inside and x not in later for x in node.operands):
                continue
            given = {i: self.axes[x] for i, x in enumerate(node.operands) if x in self.axes}
            if given and later.isdisjoint(node.operands) and self.partial.isdisjoint(node.operands):
                if node.op is Op.LOOP and (members := prove(node, given)):
                    self._add_loop(members)
                elif tie := self._light_tie(node, given):
                    self._add(node, tie)
            if node not in self.inside:
                later.add(node)

    def _light_tie(self, node: Node, given: dict[int, Axis]) -> Tie | None:
        """A large matmul, say, is better whole."""
        tie = tie_of(node, *next(iter(given.items())), self.count) if node.op in _LIGHT else None
        return tie if tie and all((*tie.operands, tie.result)[i] == axis for i, axis in given.items()) else None

    def _drop_idle_consumers(self) -> None:
        """Keep those that lead to a loop or a reduction, or that undo a transpose. Others may fuse with their users."""
        users = self.computation.users
        for node in reversed(self.nodes):
            is_part = node.op is Op.GET_TUPLE_ELEMENT
            is_kept = is_part or node.op in (Op.LOOP, Op.REDUCE, Op.TRANSPOSE)
            if not is_kept and self.inside.isdisjoint(users[node]):
                self.inside.remove(node)
                del self.ties[node], self.axes[node]

    def _add_producers(self) -> None:
        """Those that only the region uses, and always by the same axis."""
        wanted: dict[Node, set[Axis | None]] = {}
        for node in reversed(self.computation.nodes):
            if node not in self.inside:
                axes = wanted.get(node, {None})
                if len(axes) > 1 or (axis := axes.pop()) is None or is_remade(node, axis):
                    continue
                is_private = self.inside.issuperset(self.computation.users[node])
                is_cheap = node.op is not Op.GET_TUPLE_ELEMENT and node.op not in maps.REDUCTIONS
                if not (is_private and is_cheap and (tie := self._light_tie(node, {RESULT: axis}))):
                    continue
                self._add(node, tie)
            for x, each in zip(node.operands, self._operand_axes(node)):
                wanted.setdefault(x, set()).add(each)

    def _operand_axes(self, node: Node) -> tuple[Axis | None, ...]:
        if members := self.loops.get(node):
            return tuple(map(members.axes.get, members.site.operands))
        return self.ties[node].operands if node in self.ties else ()
