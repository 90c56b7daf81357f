"""Aliasing: which results of an instruction can lie in the memory of which operands.

In XLA: HloDataflowAnalysis::CanShareOperandBufferWithUser.
"""

from __future__ import annotations

from hlow.analysis.accesses import Reader, loop_index, reads_only_at, results_at, trace
from hlow.analysis.arrays import HloValue, results_of, stored_value
from hlow.analysis.heroes import hero_of, updated_operands
from hlow.indexing import linearize
from hlow.ir import Computation, Node, Op
from hlow.ir.fusions import FusionKind
from hlow.ir.graph import post_order
from hlow.ir.host_calls import aliased_leaves


class AliasAnalysis:
    """Remembers its answers, since none is cheap."""

    def __init__(self) -> None:
        self._updates: dict[Node, dict[int, int]] = {}
        self._originals: dict[HloValue, HloValue] = {}
        self._safe_pairs: dict[Computation, set[tuple[int, int]]] = {}

    def updates(self, step: Node) -> dict[int, int]:
        """For each result that a step makes by changing an operand in place, that operand's number."""
        if step not in self._updates:
            self._updates[step] = self._passed_through(step) if step.op is Op.SWITCH else _updates_of(step)
        return self._updates[step]

    def original(self, value: HloValue) -> HloValue:
        """The value that this one comes from by updates in place."""
        chain = []
        while value not in self._originals and (operand := self.updates(value.node).get(value.number)) is not None:
            chain.append(value)
            value = stored_value(value.node.operands[operand])
        original = self._originals.get(value, value)
        self._originals.update(dict.fromkeys(chain, original))
        return original

    def may_overwrite(self, kernel: Node, operand: int, result: int) -> bool:
        """Whether a fusion reads an operand only at the element of a result that it is about to write."""
        if kernel.attrs["kind"].is_merged:
            return False
        fusion = kernel.attrs["calls"]
        if (pairs := self._safe_pairs.get(fusion)) is None:
            pairs = self._safe_pairs[fusion] = _safe_pairs_of(fusion)
        return (operand, result) in pairs

    def _passed_through(self, switch: Node) -> dict[int, int]:
        """A result is an update of an operand if it is one in some branch."""
        updates: dict[int, int] = {}
        taken: set[int] = set()
        for branch in switch.callees:
            for i, result in enumerate(branch.results):
                original = self.original(stored_value(result)).node
                if original.op is Op.PARAMETER and i not in updates and original.attrs["number"] not in taken:
                    taken.add(original.attrs["number"])
                    updates[i] = 1 + original.attrs["number"]  # the branch index comes first
        return updates


def _updates_of(step: Node) -> dict[int, int]:
    if step.op is Op.LOOP:
        return {result.number: result.number for result in results_of(step)}
    if step.op is Op.HOST_CALL:
        return aliased_leaves(step.attrs["request"].root)
    if step.op is Op.FUSION and step.attrs["kind"] is FusionKind.CUSTOM and (hero := hero_of(step.attrs["calls"])):
        return {i: x.attrs["number"] for i, x in enumerate(updated_operands(hero))}
    return {}


def _safe_pairs_of(fusion: Computation) -> set[tuple[int, int]]:
    """Each operand and result, by number, that may share their memory."""
    hero, reader = hero_of(fusion), Reader()
    if hero is None or hero.op is Op.DOT:  # a dot's epilogue makes each element once, as a loop does
        dims = fusion.results[0].dims
        at = loop_index(dims)
        wanted, written = results_at(fusion, at, dims), linearize(at, dims)
    elif hero.op is Op.DYNAMIC_UPDATE_SLICE:
        index, wanted = reader.updated(hero, loop_index(hero.operands[1].dims))
        written = linearize(index, hero.dims)
    elif hero.op is Op.SCATTER:
        return {(x.attrs["number"], i) for i, x in enumerate(updated_operands(hero)) if len(fusion.users[x]) == 1}
    else:
        return set()
    loads = trace(fusion, wanted, reader).loads
    multiplied = set(post_order([hero])) if hero and hero.op is Op.DOT else ()  # read while the sums are written
    return {
        (i, j)
        for i, parameter in enumerate(fusion.parameters)
        if parameter not in multiplied and reads_only_at(loads, parameter, written)
        for j, result in enumerate(fusion.results)
        if (parameter.shape.size, parameter.dtype.itemsize) == (result.shape.size, result.dtype.itemsize)
    }
