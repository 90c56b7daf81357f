"""Proving that a value holds no -0, so that adding 0 to it changes nothing.

A sum is -0 only if both terms are, so an accumulator that starts at 0 never holds one. For a loop's state the proof is
by induction: assume it of all that start so, and drop those that a trip could break, until none is dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np

from hlow.analysis.reducers import sole_op
from hlow.indexing import maps
from hlow.ir import Computation, Node, Op, build
from hlow.ir.trees import Array
from hlow.passes.sparse_updates.memory import GAINED

_DEEPEST = 8  # levels of calls in a loop's body; each repeats the proofs inside it


def has_negative_zero(values: Array) -> bool:
    return bool(np.any(np.signbit(values) & (values == 0)))


class NegativeZeros:
    """For the values of one computation. `assumed` says which of its parameters hold no -0, by number."""

    def __init__(self, assumed: Callable[[int], bool], *, flushes: bool, doubts: set[Node] | None = None) -> None:
        """If the device `flushes` subnormals, any sum may become -0."""
        self.assumed, self.flushes = assumed, flushes
        self.doubts = set() if doubts is None else doubts  # the arrays that adding 0 may change, here and in callees
        self.known: dict[Node, bool] = {}
        self.invariants: dict[Node, set[int]] = {}

    def inside(self, call: Node, *, afresh: bool = False) -> NegativeZeros:
        """For a loop's body or a switch's branch."""

        def assumed(i: int) -> bool:
            return i in self._invariant(call) if call.op is Op.LOOP else self.are_absent(call.operands[1 + i])

        return NegativeZeros(assumed, flushes=self.flushes, doubts=None if afresh else self.doubts)

    def hoping(self, loop: Node, numbers: Collection[int]) -> tuple[list[int], NegativeZeros]:
        """Which more state would stay free of -0 if these numbers started so; and what the body would then know."""
        hoped = self._kept_by(loop.attrs["body"], self._given(loop).union(numbers))
        return sorted(hoped - self._invariant(loop)), NegativeZeros(hoped.__contains__, flushes=self.flushes)

    def ignore_adding_zero(self, array: Node) -> bool:
        if not self.are_absent(array):
            self.doubts.add(array)
        return self.are_absent(array)

    def are_absent(self, value: Node) -> bool:
        stack = [value]
        while stack:
            node = stack[-1]
            if node not in self.known:
                sources, combine = self._rule(node)
                if waiting := [x for x in sources if x not in self.known]:
                    stack += waiting
                    continue
                self.known[node] = combine([self.known[x] for x in sources])
            stack.pop()
        return self.known[value]

    def _rule(self, node: Node) -> tuple[Sequence[Node], Callable[[list[bool]], bool]]:
        """The values that the answer depends on, and how."""
        operands = node.operands
        if not node.dtype.is_float:
            return (), all
        match node.op:
            case Op.PARAMETER:
                return (), lambda _: node.attrs["number"] != GAINED and self.assumed(node.attrs["number"])
            case Op.CONSTANT:
                return (), lambda _: not has_negative_zero(node.attrs["value"])
            case Op.ADD if not self.flushes and all(x.op is not Op.MULTIPLY for x in operands):  # an FMA can underflow
                return operands, any
            case Op.SCATTER if sole_op(node.attrs["to_apply"]) is Op.ADD and not self.flushes:
                return operands[:1], all
            case Op.SCATTER if node.attrs["to_apply"].root.op is Op.PARAMETER:
                return operands, all
            case Op.GET_TUPLE_ELEMENT if operands[0].op in (Op.LOOP, Op.SWITCH):
                return operands[0].operands, partial(self._of_result, operands[0], node.attrs["index"])
            case Op.GET_TUPLE_ELEMENT if operands[0].op is Op.OPT_BARRIER:
                return [build.element(operands[0].operands[0], node.attrs["index"])], all
        copies = node.op in maps.MOVES or node.op in maps.CHOICES or node.op in (Op.SELECT, Op.ARITHMETIC_FENCE)
        return (operands, all) if copies else ((), any)

    def _of_result(self, call: Node, index: int, _: list[bool]) -> bool:
        if call.op is Op.LOOP:
            return index in self._invariant(call)
        if call not in self.invariants:
            self.invariants[call] = set.intersection(*(self.inside(call)._results(x) for x in call.callees))
        return index in self.invariants[call]

    def _results(self, computation: Computation) -> set[int]:
        return {i for i, result in enumerate(computation.results) if self.are_absent(result)}

    def _given(self, loop: Node) -> set[int]:
        return {i for i, x in enumerate(loop.operands) if self.are_absent(x)}

    def _invariant(self, loop: Node) -> set[int]:
        """The operands that hold no -0 on any trip."""
        if loop not in self.invariants:
            self.invariants[loop] = self._kept_by(loop.attrs["body"], self._given(loop))
        return self.invariants[loop]

    def _kept_by(self, body: Computation, assumed: set[int]) -> set[int]:
        state = set(range(len(body.results)))
        if body.extent[0] > _DEEPEST:
            return assumed - state
        while broken := (assumed & state) - NegativeZeros(assumed.__contains__, flushes=self.flushes)._results(body):
            assumed = assumed - broken
        return assumed
