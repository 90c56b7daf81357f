"""What the emitters of reductions and of nested computations ask of the elemental emitter, which calls them in turn."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from hlow.codegen.arrays import Buffer
from hlow.indexing import MultiIndex
from hlow.ir import Computation, Node
from hlow.llvm.builder import Kernel
from hlow.llvm.values import Value

# Where an instruction's elements come from, in place of computing them. A tuple gives a value for each array.
Source = Buffer | Callable[[MultiIndex], Sequence[Value]]


class ElementGenerator(Protocol):
    k: Kernel
    sources: dict[Node, Source]

    def __call__(self, node: Node, at: MultiIndex) -> Value: ...

    def call(self, computation: Computation, arguments: Sequence[Value]) -> list[Value]: ...
