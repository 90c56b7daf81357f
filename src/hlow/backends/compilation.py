"""One compile of one module, and the passes that every back end's pipeline starts with."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from hlow.analysis.dynamic_shapes import has_dynamic_shapes
from hlow.ir import Computation, Module, Shape
from hlow.ir.cached import cached
from hlow.ir.host_calls import HostServices
from hlow.options import Options
from hlow.passes.normalise import normalise
from hlow.passes.runner import Pass, PassRunner

if TYPE_CHECKING:
    from hlow.passes.dynamic_shapes.signature import DynamicSignature


class Compilation:
    """A module with no symbolic sizes, and all else that its code depends on but the target."""

    def __init__(
        self,
        module: Module,
        options: Options,
        host: HostServices,
        donated: Collection[int] = (),
        lower_collectives: Callable[[Computation], Computation] | None = None,
    ) -> None:
        """`donated` has the inputs that the program may overwrite. With no `lower_collectives`, it runs alone."""
        self._run = PassRunner(options).run
        self.module, self.options, self.host, self.donated = module, options, host, frozenset(donated)
        self.first_passes = list(self._first_passes(lower_collectives))
        self.dynamic: DynamicSignature | None = None  # how to pad and crop its arrays, once those passes have run

    @cached
    def normal_form(self) -> Computation:
        """What `first_passes` leave: flat arrays of fixed sizes, and every host call that the program will make."""
        return self._run(self.first_passes, self.module.entry)

    def run(self, passes: Sequence[Pass]) -> Computation:
        """What a pipeline's passes leave. They start with `first_passes`."""
        first, rest = passes[: len(self.first_passes)], passes[len(self.first_passes) :]
        assert first == self.first_passes
        return self._run(rest, self.normal_form)

    @property
    def signature(self) -> tuple[list[Shape], list[Shape]]:
        """The arrays that the compiled program takes and gives."""
        return [x.shape for x in self.normal_form.parameters], list(self.normal_form.result_shape.leaves())

    def _first_passes(self, lower_collectives: Callable[[Computation], Computation] | None) -> Iterator[Pass]:
        yield Pass("normalise", normalise)
        if self.options.trap_nans:  # before any rewrite, so that it blames the user's own instructions
            from hlow.passes.trap_nans import trap_nans

            yield Pass("trap-nans", trap_nans)
        if has_dynamic_shapes(self.module):
            yield Pass("dynamic-padder", self._pad)
        if lower_collectives:  # before anything that depends on the target, so that all devices agree on their order
            yield Pass("lower-collectives", lower_collectives)

    def _pad(self, entry: Computation) -> Computation:
        from hlow.passes.dynamic_shapes.padder import remove_dynamic_shapes

        entry, self.dynamic = remove_dynamic_shapes(entry)
        return entry
