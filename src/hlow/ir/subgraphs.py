"""Subgraphs: extract one as a computation of its own, and put what calls it in its place."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping

from hlow.ir import build
from hlow.ir.graph import Computation, Node, Origin
from hlow.ir.ops import Op
from hlow.ir.records import NamedTuple
from hlow.ir.rewrite import Rebuilder

VIEWS = (Op.RESHAPE, Op.GET_TUPLE_ELEMENT)  # which only rename an array


class Subgraph(NamedTuple):
    body: Computation  # whose root is a tuple
    operands: list[Node]  # of the graph that it came from, one for each parameter


def extract(
    name: str,
    members: Iterable[Node],
    results: Iterable[Node],
    origin_of: Callable[[Node], Origin | None],
    stand_in: Callable[[Node], Node | None] = lambda _: None,
    cuts: Container[tuple[Node, int]] = (),
) -> Subgraph:
    """Copy `members`, which are in post-order, and any views of them. `results` are among those.

    Any other operand becomes a parameter, unless it has a `stand_in`. `cuts` has the users and operand numbers at which
    even a member does.
    """
    copies: dict[Node, Node] = {}
    parameters: dict[Node, Node] = {}

    def parameter(node: Node) -> Node:
        if node not in parameters:
            parameters[node] = build.parameter(len(parameters), node.type, origin_of(node))
        return parameters[node]

    for member in members:
        operands = [
            parameter(x) if (member, i) in cuts else _copy_of(x, copies) or stand_in(x) or parameter(x)
            for i, x in enumerate(member.operands)
        ]
        copies[member] = member.with_operands(operands)
    root = build.tuple_of(_copy_of(x, copies) or parameter(x) for x in results)
    return Subgraph(Computation(name, list(parameters.values()), root), list(parameters))


def _copy_of(node: Node, copies: dict[Node, Node]) -> Node | None:
    if node not in copies and node.op in VIEWS and (source := _copy_of(node.operands[0], copies)):
        copies[node] = node.with_operands([source])
    return copies.get(node)


def replace_uses(computation: Computation, replacements: Mapping[Node, Node]) -> Computation:
    """Replace nodes all at once, by graphs that are built on any nodes of the computation, even later ones.

    That must make no cycle. In XLA: HloInstruction::ReplaceAllUsesWith.
    """
    if not replacements:
        return computation
    new, stack = Rebuilder(computation), [computation.root, *computation.effects]
    while stack:
        node = stack.pop()
        if node in new:
            continue
        replacement = replacements.get(node, node)
        sources = node.operands if replacement is node else (replacement,)
        if waiting := [x for x in sources if x not in new]:
            stack += [node, *waiting]
        else:
            new[node] = new.on_new_operands(node) if replacement is node else new[replacement]
    return new.finish()
