"""The call graph of a tree's functions, read from the text alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hlow.frontends.mlir.tree import Operation, Region, Tree
from hlow.ir.limits import MAX_NESTING


def operations_in(regions: Sequence[Region]) -> Iterator[Operation]:
    for region in regions:
        for op in region.operations:
            yield op
            yield from operations_in(op.regions)


def callees_of(op: Operation) -> list[str]:
    if op.name not in ("call", "func.call"):
        return []
    return [name for name in (op.attrs.get("callee"), *op.attrs.get("", ())) if isinstance(name, str)]


def expansion(tree: Tree, entry: str) -> int:
    """At least how many operations a function has once its calls are inlined. Recursion and deep nesting count as 0."""
    sizes: dict[str, int] = {}

    def size(name: str, depth: int) -> int:
        if name not in sizes and name in tree.functions and depth <= MAX_NESTING:
            sizes[name] = 0
            operations = list(operations_in(tree.functions[name].regions))
            sizes[name] = len(operations) + sum([size(x, depth + 1) for op in operations for x in callees_of(op)])
        return sizes.get(name, 0)

    return size(entry, 0)
