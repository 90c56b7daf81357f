"""Select-and-scatter as a windowed argmax and a scatter. In XLA: SelectAndScatterExpander.

Those two are variadic, so they can take a complex value as its parts.
"""

from __future__ import annotations

from hlow.ir import Node, Op, Shape, build, make
from hlow.ir.dtypes import S64


def select_and_scatter(node: Node) -> Node:
    x, source, initial = node.operands
    size, count = x.shape.size, source.shape.size
    nowhere = build.constant(size, S64)  # the index of padding, which the scatter drops

    def prefers(first: Node, second: Node) -> Node:
        return build.inline(node.attrs["select"], [first, second])

    def chosen(a: Node, i: Node, b: Node, j: Node) -> list[Node]:
        keep = j.eq(size) | (i.ne(size) & build.select(i < j, prefers(a, b), ~prefers(b, a)))
        return [build.select(keep, a, b), build.select(keep, i, j)]

    indices = build.reshape(build.iota([size], 0, S64), x.dims)
    choose = build.trace("choose", [initial.type, Shape(S64)] * 2, chosen)
    winners = make(Op.REDUCE_WINDOW, x, indices, initial, nowhere, window=node.attrs["window"], to_apply=choose)
    scattered = make(
        Op.SCATTER,
        build.broadcast(initial, [size]),
        build.reshape(build.element(winners, 1), [count]),
        build.reshape(source, [count]),
        update_window_dims=(),
        inserted_window_dims=(0,),
        scatter_dims_to_operand_dims=(0,),
        index_vector_dim=1,
        to_apply=node.attrs["scatter"],
    )
    return build.reshape(scattered, x.dims)
