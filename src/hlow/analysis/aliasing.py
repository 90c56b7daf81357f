"""Which results of a step can lie in the memory of which operands."""

from __future__ import annotations

from hlow.analysis.accesses import Reader, fresh_index, reads_only_at, results_at, trace
from hlow.analysis.arrays import Value, results_of, stored_value
from hlow.analysis.heroes import hero_of, updated_operands
from hlow.indexing import linearize
from hlow.ir import Computation, Node, Op


class InPlace:
    """Remembers its answers, since none is cheap."""

    def __init__(self) -> None:
        self._updates: dict[Node, dict[int, int]] = {}
        self._firsts: dict[Value, Value] = {}
        self._safe_pairs: dict[Computation, set[tuple[int, int]]] = {}

    def updates(self, step: Node) -> dict[int, int]:
        """For each result that a step makes by changing an operand in place, that operand's number."""
        if step not in self._updates:
            self._updates[step] = self._passed_through(step) if step.op is Op.SWITCH else _updates_of(step)
        return self._updates[step]

    def first(self, value: Value) -> Value:
        """The value that this one comes from by updates in place."""
        chain = []
        while value not in self._firsts and (operand := self.updates(value.node).get(value.number)) is not None:
            chain.append(value)
            value = stored_value(value.node.operands[operand])
        first = self._firsts.get(value, value)
        self._firsts.update(dict.fromkeys(chain, first))
        return first

    def may_overwrite(self, kernel: Node, operand: int, result: int) -> bool:
        """Whether a fusion reads an operand only at the element of a result that it is about to write."""
        if kernel.attrs["rows"]:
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
                first = self.first(stored_value(result)).node
                if first.op is Op.PARAMETER and i not in updates and first.attrs["number"] not in taken:
                    taken.add(first.attrs["number"])
                    updates[i] = 1 + first.attrs["number"]  # the choice comes first
        return updates


def _updates_of(step: Node) -> dict[int, int]:
    if step.op is Op.LOOP:
        return {result.number: result.number for result in results_of(step)}
    if step.op is Op.FUSION and not step.attrs["rows"] and (hero := hero_of(step.attrs["calls"])):
        return {i: x.attrs["number"] for i, x in enumerate(updated_operands(hero))}
    return {}


def _safe_pairs_of(fusion: Computation) -> set[tuple[int, int]]:
    """Each operand and result, by number, that may share their memory."""
    hero, reader = hero_of(fusion), Reader()
    if hero is None:
        dims = fusion.results[0].dims
        at = fresh_index(dims)
        wanted, written = results_at(fusion, at, dims), linearize(at, dims)
    elif hero.op is Op.DYNAMIC_UPDATE_SLICE:
        position, wanted = reader.updated(hero, fresh_index(hero.operands[1].dims))
        written = linearize(position, hero.dims)
    elif hero.op is Op.SCATTER:
        return {(x.attrs["number"], i) for i, x in enumerate(updated_operands(hero)) if len(fusion.users[x]) == 1}
    else:
        return set()
    loads = trace(fusion, wanted, reader).loads
    return {
        (i, j)
        for i, parameter in enumerate(fusion.parameters)
        if reads_only_at(loads, parameter, written)
        for j, result in enumerate(fusion.results)
        if (parameter.shape.size, parameter.dtype.itemsize) == (result.shape.size, result.dtype.itemsize)
    }
