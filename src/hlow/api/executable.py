"""A compiled program, as its user sees it. In XLA: PjRtLoadedExecutable."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hlow.backends.backend import Compiled, Runner
from hlow.driver import Build, Input
from hlow.errors import UnsupportedError
from hlow.ir import Module, Shape
from hlow.ir.trees import Array
from hlow.options import Options
from hlow.runtime.devices import backend_of, choose_device
from hlow.runtime.feeds import Feed
from hlow.runtime.host import Host
from hlow.runtime.signature import ArraySpec, ProgramSignature
from hlow.runtime.variants import Variants, shapes_of

if TYPE_CHECKING:
    from hlow.runtime.collectives.replicas import Replicas
    from hlow.tools.inspection.explain import Explanation
    from hlow.tools.inspection.profile import Profile


class Executable:
    """Call it with an array for each of its `inputs`, by position or by name, to get a tuple of its `outputs`.

    Any number of threads may call it at once.
    """

    # With `__call__` a slot, a call goes straight to the generated builtin, through no Python frame.
    __slots__ = ("__call__", "__weakref__", "_build", "_one_replica", "_variants")

    def __init__(
        self,
        program: Input,
        device: str | None,
        donate: Iterable[int | str],
        options: Options,
        replicas: Replicas | None = None,
    ) -> None:
        signature = ProgramSignature(program.interface)
        donated = signature.numbers_of(donate)
        self._build = Build(program, options, Host(choose_device(device)), donated, replicas)
        is_symbolic, load = program.interface.specialize is not None, functools.partial(_load, self._build)
        self._variants = variants = Variants(signature, is_symbolic, device, load)
        shortcut = None if variants.is_symbolic else variants.variant(variants.device, ()).shortcut
        self.__call__: Runner = shortcut(variants.call) if shortcut else variants.call
        if replicas:
            self._one_replica = self.__call__
            self.__call__ = functools.partial(replicas.run_own, self._one_replica)

    def run_replicas(self, arguments: Sequence[Sequence[Any] | Mapping[str, Any]]) -> list[tuple[Any, ...]]:
        """Run every replica, each on a thread. Takes each one's arguments, and gives each one's results."""
        from hlow.runtime.collectives.replicas import jobs_for

        if replicas := self._build.replicas:
            return replicas.run_all(self._one_replica, arguments)
        return [job() for job in jobs_for(self.__call__, arguments, 1)]

    def explain(self, /, *positional: Any, **named: Any) -> Explanation:
        """Its kernels, copies and memory. Only a program with symbolic sizes needs arguments."""
        from hlow.tools.inspection.explain import explain

        arguments = self._conformed(positional, named) if positional or named else None
        return explain(self._inspected(arguments), backend_of(self.device).generate)

    def profile(self, /, *positional: Any, **named: Any) -> Profile:
        """Call it some times on these arguments, and time each kernel."""
        from hlow.tools.inspection.profile import profile

        if self.device != "cpu":
            raise UnsupportedError(f"a program can be profiled only on the device cpu, not on {self.device}")
        if self._build.replicas:
            raise UnsupportedError("a program that runs as replicas cannot be profiled")
        arguments = self._conformed(positional, named)
        return profile(self._inspected(arguments), arguments)

    def _conformed(self, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Array]:
        signature = self._variants.signature
        return [signature.conform(i, x) for i, x in enumerate(signature.bind(positional, named))]

    def _inspected(self, arguments: Sequence[Array] | None) -> Build:
        build = self._build
        return replace(build, input=build.input if arguments is None else build.input.specialised(shapes_of(arguments)))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<hlow.Executable {self._build.input.interface.name}({inputs}) -> ({outputs}) on {self.device}>"

    @property
    def inputs(self) -> tuple[ArraySpec, ...]:
        return self._variants.signature.inputs

    @property
    def outputs(self) -> tuple[ArraySpec, ...]:
        return self._variants.signature.outputs

    @property
    def device(self) -> str:
        return self._variants.device

    @property
    def replicas(self) -> int:
        """How many devices run it together."""
        return self._build.replicas.count if self._build.replicas else 1

    @property
    def infeed(self) -> Feed:
        """The queue that the program's `infeed` instructions read."""
        return self._build.host.infeed

    @property
    def outfeed(self) -> Feed:
        """The queue that its `outfeed` instructions write."""
        return self._build.host.outfeed


def replica_on(module: Module, device: str, donate: Iterable[int], options: Options, replicas: Replicas) -> Runner:
    """One replica's part of a program, for a caller that starts the replicas itself."""
    return Executable(Input.of(module), device, donate, options, replicas)._one_replica


def _load(build: Build, device: str, shapes: Sequence[Shape]) -> Compiled:
    return replace(build, input=build.input.specialised(shapes), host=build.host.on(device)).load()
