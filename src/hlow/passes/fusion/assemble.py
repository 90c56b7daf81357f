"""Turn groups into FUSION instructions."""

from __future__ import annotations

from collections.abc import Callable

from hlow.analysis import heroes
from hlow.analysis.costs import FUSIBLE
from hlow.ir import Computation, Node, Op, TupleShape, build
from hlow.ir.rewrite import map_callees
from hlow.passes.fusion.grouping import Group, Grouping


def fusion_of(inner: Computation, operands: list[Node], rows: int = 0) -> Node:
    attrs = {"kind": "kInput" if rows else "kLoop", "calls": inner, "rows": rows}
    origin = next((x.origin for x in inner.results if x.origin), None)
    return Node(Op.FUSION, tuple(operands), attrs, inner.result_shape, origin)


def assemble(computation: Computation, grouping: Grouping, fuse: Callable[[Computation], Computation]) -> Computation:
    """`fuse` is applied to loop bodies and branches."""
    place = {node: i for i, node in enumerate(computation.nodes)}
    at_place = {kernel.place: kernel for kernel in grouping.kernels}
    stored: dict[Node, Node] = {}

    def in_memory(node: Node) -> Node:
        """Views are made on demand, since what they look at may be stored later than their own place."""
        if node not in stored:
            sources = [in_memory(x) for x in node.operands]
            if node.op is Op.GET_TUPLE_ELEMENT:
                stored[node] = build.element(sources[0], node.attrs["index"])
            else:
                assert node.op not in FUSIBLE or node.op is Op.RESHAPE, node
                new = node.with_operands(sources) if sources else node
                stored[node] = map_callees(new, fuse) if node.op in (Op.LOOP, Op.SWITCH) else new
        return stored[node]

    for i, node in enumerate(computation.nodes):
        if kernel := at_place.get(i):
            inner, operands = _extract(kernel, place)
            results = iter(build.elements(fusion_of(inner, [in_memory(x) for x in operands])))
            for root in kernel.roots:
                is_tuple = isinstance(root.type, TupleShape)
                stored[root] = build.tuple_of(next(results) for _ in root.type.leaves()) if is_tuple else next(results)
        elif node in grouping.others and node.op is not Op.TUPLE:
            in_memory(node)
    root, effects = in_memory(computation.root), [stored[x] for x in computation.effects]
    return Computation(computation.name, computation.parameters, root, effects)


def _extract(kernel: Group, place: dict[Node, int]) -> tuple[Computation, list[Node]]:
    """A group as a computation of its own, and the values that it takes."""
    parameters: dict[Node, Node] = {}
    inside: dict[Node, Node] = {}

    def parameter(node: Node) -> Node:
        if node not in parameters:
            parameters[node] = build.parameter(len(parameters), node.type)
        return parameters[node]

    def operand(node: Node) -> Node:
        if node in inside:
            return inside[node]
        if node.op is Op.CONSTANT and node.shape.size == 1:
            return node
        if node.op is Op.GET_TUPLE_ELEMENT and node.operands[0] in inside:
            return inside.setdefault(node, node.with_operands([inside[node.operands[0]]]))
        # Nothing is read from any other operand, so it need not exist.
        return parameter(node) if node in kernel.read else build.full(node.shape, 0)

    for node in sorted(kernel.members, key=place.__getitem__):
        fused = heroes.fused_operands(node) if node is kernel.hero else range(len(node.operands))
        inside[node] = node.with_operands(
            (operand if i in fused else parameter)(x) for i, x in enumerate(node.operands)
        )
    results = [x for root in kernel.roots for x in build.elements(inside[root])]
    return Computation("fused", list(parameters.values()), build.tuple_of(results)), list(parameters)
