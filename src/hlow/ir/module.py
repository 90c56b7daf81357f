"""A whole program: its entry computation, and how it is called. In XLA: HloModule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hlow.ir.attributes import Alias
from hlow.ir.graph import Computation
from hlow.ir.shapes import Shape
from hlow.ir.sharding import ONE_DEVICE, Partitioning


@dataclass(frozen=True, eq=False, repr=False)
class Module:
    """A whole program. `str(module)` is HLO text.

    `input_names` and `output_names` have one entry for each array of the entry's parameters and result, or none
    at all; an array with no name has "". A program with symbolic sizes has `specialize`, which takes the shapes
    of its arguments and gives the program for them; its own `entry` is only a signature.
    """

    name: str
    entry: Computation
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()
    aliases: tuple[Alias, ...] = ()
    specialize: Callable[[Sequence[Shape]], Module] | None = None
    partitioning: Partitioning = ONE_DEVICE

    def __str__(self) -> str:
        from hlow.ir.printer import print_module  # few runs print, so they do not import it

        return print_module(self.name, self.entry, self.input_names, self.aliases, self.partitioning)

    def __repr__(self) -> str:
        return f"<hlow.Module {self.name}>"

    def computations(self) -> list[Computation]:
        return self.entry.call_graph()
