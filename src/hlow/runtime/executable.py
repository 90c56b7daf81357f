"""A compiled program, as its user sees it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hlow.errors import DeviceError
from hlow.host import Feed, Host
from hlow.ir import DType, Module, Shape
from hlow.options import Options
from hlow.passes.dynamic_shapes import DynamicSignature, has_dynamic_shapes
from hlow.runtime.backend import Build, Compiled, Runner
from hlow.runtime.cache.outlines import Outline, whole
from hlow.runtime.compiling import compiling
from hlow.runtime.devices import backend_of, choose_device, device_holding
from hlow.runtime.signature import ArraySpec, Signature

if TYPE_CHECKING:
    from hlow.runtime.inspection.explanation import Explanation
    from hlow.runtime.inspection.profiling import Profile
    from hlow.runtime.replicated import Replicas

_MOST_VARIANTS = 256  # of a program with symbolic sizes; the oldest then goes


class Executable:
    """Call it with an array for each of its `inputs`, by position or by name, to get a tuple of its `outputs`.

    Any number of threads may call it at once.
    """

    # With `__call__` a slot, a call goes straight to the generated builtin, through no Python frame.
    __slots__ = ("__call__", "__weakref__", "_one_replica", "_variants")

    def __init__(
        self,
        module: Module,
        device: str | None,
        donate: Iterable[int | str],
        options: Options,
        replicas: Replicas | None = None,
    ) -> None:
        self._variants = variants = _Variants(module, device, donate, options, replicas)
        shortcut = None if module.specialize else variants.compiled(variants.device, ()).shortcut
        self.__call__: Runner = shortcut(variants.call) if shortcut else variants.call
        if replicas:
            self._one_replica = self.__call__
            self.__call__ = functools.partial(replicas.run_own, self._one_replica)

    def run_replicas(self, arguments: Sequence[Sequence[Any] | Mapping[str, Any]]) -> list[tuple[Any, ...]]:
        """Run every replica, each on a thread. Takes each one's arguments, and gives each one's results."""
        from hlow.runtime.replicated import jobs_for

        if replicas := self._variants.replicas:
            return replicas.run_all(self._one_replica, arguments)
        return [job() for job in jobs_for(self.__call__, arguments, 1)]

    def explain(self, /, *positional: Any, **named: Any) -> Explanation:
        """Its kernels, copies and memory. Only a program with symbolic sizes needs arguments."""
        from hlow.runtime.inspection.executables import explain

        return explain(self._variants, positional, named)

    def profile(self, /, *positional: Any, **named: Any) -> Profile:
        """Call it some times on these arguments, and time each kernel."""
        from hlow.runtime.inspection.executables import profile

        return profile(self._variants, positional, named)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<hlow.Executable {self._variants.module.name}({inputs}) -> ({outputs}) on {self.device}>"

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
        return self._variants.replicas.count if self._variants.replicas else 1

    @property
    def infeed(self) -> Feed:
        """The queue that the program's `infeed` instructions read."""
        return self._variants.host.infeed

    @property
    def outfeed(self) -> Feed:
        """The queue that its `outfeed` instructions write."""
        return self._variants.host.outfeed


def replica_on(module: Module, device: str, donate: Iterable[int], options: Options, replicas: Replicas) -> Runner:
    """One replica's part of a program, for a caller that starts the replicas itself."""
    return Executable(module, device, donate, options, replicas)._one_replica


class _Variants:
    """The general way to call a program: it is compiled for each device and each set of symbolic sizes that comes."""

    def __init__(
        self,
        module: Module,
        device: str | None,
        donate: Iterable[int | str],
        options: Options,
        replicas: Replicas | None,
    ) -> None:
        self.replicas = replicas
        self.module, self.options, self.signature = module, options, Signature(module)
        self.device, self.follows_arguments = choose_device(device), device is None
        self.donated = self.signature.numbers_of(donate)
        self.host = Host(self.device)
        self._backend = backend_of(self.device)
        self._compiled: dict[tuple[str, tuple[Shape, ...]], Compiled] = {}
        self._lock = threading.RLock()

    def call(self, /, *positional: Any, **named: Any) -> tuple[Any, ...]:
        try:
            return self._call(self.signature.bind(positional, named))
        except MemoryError as error:
            raise DeviceError(f"out of memory: {error}") from None

    def _call(self, values: Sequence[Any]) -> tuple[Any, ...]:
        device = (self.follows_arguments and device_holding(values)) or self.device
        backend = self._backend if device == self.device else backend_of(device)
        arguments = []
        for number, value in enumerate(values):
            array = backend.adopt(value, device)
            if array is None:
                array = self.signature.conform(number, value)
            else:
                self.signature.check(number, array.dtype, array.shape)
            arguments.append(array)
        shapes = tuple(Shape(DType.of(x.dtype), x.shape) for x in arguments) if self.module.specialize else ()
        return self.compiled(device, shapes).run(*arguments)

    def compiled(self, device: str, shapes: tuple[Shape, ...]) -> Compiled:
        if found := self._compiled.get((device, shapes)):
            return found
        with compiling(), self._lock:
            if (device, shapes) not in self._compiled:
                if len(self._compiled) >= _MOST_VARIANTS:
                    del self._compiled[next(iter(self._compiled))]
                module = self.module.specialize(shapes) if self.module.specialize else self.module
                self._compiled[device, shapes] = self._compile(module, device)
            return self._compiled[device, shapes]

    def _compile(self, module: Module, device: str) -> Compiled:
        host = self.host.on(device)
        if isinstance(module, Outline) and device == "cpu":
            from hlow.runtime.on_cpu import compile_outline

            return compile_outline(module, self.options, self.donated, host)
        module = whole(module)
        backend, entry, dynamic = backend_of(device), module.entry, None
        if backend.needs_normal_form or self.replicas or self.options.trap_nans or has_dynamic_shapes(module):
            from hlow.runtime import driver

            entry, dynamic = driver.prepare(module, self.options)
        if self.replicas:
            entry = self.replicas.lower(entry, device, deterministic=self.options.deterministic)
        compiled = backend.compile(Build(entry, device, self.options, self.donated, host))
        if dynamic is None:
            return compiled
        return Compiled(functools.partial(_run_padded, compiled.run, dynamic, [x.name for x in self.signature.inputs]))


def _run_padded(run: Runner, dynamic: DynamicSignature, names: Sequence[str], *arguments: Any) -> tuple[Any, ...]:
    on_host = [np.asarray(x) if shape.dynamic else x for x, shape in zip(arguments, dynamic.inputs)]
    return dynamic.crop_results(run(*dynamic.pad_arguments(on_host, names)))
