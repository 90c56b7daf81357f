"""Making FUSION instructions: of a group of instructions, or of other fusions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from hlow.analysis import heroes
from hlow.analysis.arrays import HloValue, value_of
from hlow.ir import Computation, Node, Op, Origin, TupleShape, build
from hlow.ir.fusions import fusion_of
from hlow.ir.subgraphs import Subgraph, extract
from hlow.passes.fusion.instruction_fusion import Group


def fusions_for(computation: Computation, kernels: Iterable[Group]) -> dict[Node, Node]:
    """For each value that a kernel stores, the result of a fusion that replaces it."""
    place = {node: i for i, node in enumerate(computation.nodes)}
    replacements = {}
    for kernel in kernels:
        results = iter(build.elements(fusion_of(kernel.kind, *_extracted(kernel, place))))
        for root in kernel.roots:
            own = [next(results) for _ in root.type.leaves()]
            replacements[root] = build.tuple_of(own) if isinstance(root.type, TupleShape) else own[0]
    return replacements


def _extracted(kernel: Group, place: dict[Node, int]) -> Subgraph:
    def origin_of(operand: Node) -> Origin:
        return Origin(why_not_fused=kernel.why_not_fused.get(value_of(operand).node, ""))

    def stand_in(operand: Node) -> Node | None:
        if operand.op is Op.CONSTANT and operand.shape.size == 1:
            return operand
        return None if operand in kernel.read else build.full(operand.shape, 0)  # unread, so it need not exist

    members = sorted(kernel.members, key=place.__getitem__)
    results = [x for root in kernel.roots for x in build.elements(root)]
    cuts = {(kernel.hero, i) for i in heroes.unfused_operands(kernel.hero)} if kernel.hero else ()
    return extract("fused", members, results, origin_of, stand_in, cuts)


def nested(name: str, fusions: Sequence[Node], exported: Iterable[HloValue]) -> Subgraph:
    """Fusions, each after those that it reads, in one computation. It keeps their reasons for what stayed out."""
    origins = {x: inner.origin for each in fusions for x, inner in zip(each.operands, each.attrs["calls"].parameters)}
    return extract(name, fusions, [build.element(*value) for value in exported], origins.get)


def redirected(computation: Computation, exported: Iterable[HloValue], fusion: Node) -> dict[Node, Node]:
    """The replacements that make some fusions' readers take the `exported` results from this one."""
    return {
        user: result
        for value, result in zip(exported, build.elements(fusion))
        for user in computation.users[value.node]
        if user.attrs["index"] == value.number
    }
