"""Which version of each large array its memory holds, as a computation is rewritten from top to bottom.

Only one version can be there at a time. When an older one is wanted again, the updates since are undone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlow.analysis.updates import unreshaped
from hlow.ir import Node, Shape, build
from hlow.ir.records import NamedTuple
from hlow.passes.sparse_updates.backgrounds import Constant
from hlow.passes.sparse_updates.regions import Region

GAINED = -1  # the number of a new parameter, until its computation is finished


class Scratch(NamedTuple):
    """An array that is filled once, outside the outermost loop. Its users leave it full of `fill`, if it has one."""

    shape: Shape
    fill: Constant | None
    number: int = 0

    def initial(self) -> Node:
        return build.full(self.shape, self.fill.value if self.fill else 0)


class Memory:
    def __init__(self) -> None:
        self.current: dict[Node, Node] = {}  # for each base, the last instruction to have written to its memory
        self.held: dict[Node, Node | None] = {}  # the lazy value that this is, if it is not the base's own
        self.undo: dict[Node, list[tuple[Region, Node]]] = {}
        self.scratches: dict[Scratch, Node] = {}  # the parameters that the computation has gained

    def scratch(self, shape: Shape, fill: Constant | None, number: int = 0) -> Node:
        return self.scratches.setdefault(Scratch(shape, fill, number), build.parameter(GAINED, shape))

    def fetch(self, node: Node) -> Node:
        """A value that is not lazy, from where it lies now."""
        base = unreshaped(node)
        if base not in self.current:
            return node
        self.held.pop(base, None)
        for region, elements in reversed(self.undo.pop(base, [])):
            self.current[base] = region.write(self.current[base], elements)
        return build.reshape(self.current[base], node.dims)

    def holding(self, base: Node, value: Node) -> Node | None:
        return build.reshape(self.current[base], value.dims) if self.held.get(base) is value else None

    def lend(self, base: Node) -> Callable[[Node], None]:
        """Let something borrow the base's memory. The function takes it back, with the contents that it has now."""
        held, undo = self.held.get(base), list(self.undo.get(base, ()))

        def take_back(array: Node) -> None:
            self.current[base], self.held[base], self.undo[base] = array, held, undo

        return take_back

    def overwrite(self, base: Node, before: Node, regions: Sequence[Region], value: Node, array: Node) -> None:
        """The base's memory held `before`. Now these regions have changed, and it holds `array`, which is `value`."""
        self.undo.setdefault(base, []).extend((region, region.read(before)) for region in regions)
        self.current[base], self.held[base] = array, value
