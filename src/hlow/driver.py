"""The compiler driver: read a program, look it up in the cache, and on a miss run its back end's pipeline.

The compiler itself is imported only when something must be compiled, since importing it takes longer than a cache hit.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hlow.analysis.dynamic_shapes import has_dynamic_shapes
from hlow.backends.backend import Compiled, Runner
from hlow.errors import ArgumentError
from hlow.ir import Module, Partitioning, Shape
from hlow.ir.cached import cached
from hlow.ir.records import dataclass
from hlow.options import Options
from hlow.runtime.cache import interfaces, keys
from hlow.runtime.devices import backend_of
from hlow.runtime.host import Host
from hlow.runtime.signature import ProgramSignature
from hlow.system import store
from hlow.system.launcher import launched_ranks

if TYPE_CHECKING:
    from hlow.backends.compilation import Compilation
    from hlow.backends.cpu.backend import Image
    from hlow.backends.cpu.runtime.loader import LoadedProgram
    from hlow.passes.dynamic_shapes.signature import DynamicSignature
    from hlow.passes.sharding.spmd.partitioner import CustomRule
    from hlow.runtime.collectives.replicas import Replicas

Program = Module | str | os.PathLike[str]


@dataclass(frozen=True)
class Input:
    """A program that has been read. If the cache knows its text, it is parsed only when something needs that."""

    interface: Module  # has its names and shapes, and perhaps no instructions
    module: Callable[[], Module]
    text_digest: str | None = None  # if the cache may know it by that

    @staticmethod
    def of(module: Module) -> Input:
        return Input(module, lambda: module)

    def specialised(self, shapes: Sequence[Shape]) -> Input:
        """With any symbolic sizes settled by the shapes of arguments."""
        return Input.of(self.interface.specialize(shapes)) if self.interface.specialize else self


def read(program: Program, *, uses_cache: bool = False) -> Input:
    if isinstance(program, Module):
        return Input.of(program)
    text, parse = _text_of(program)
    if not uses_cache:
        return Input.of(parse())
    digest = keys.text_digest(text)
    if interface := interfaces.lookup(digest):
        return Input(interface, functools.cache(parse), digest)
    module = parse()
    if module.specialize or module.partitioning != Partitioning() or has_dynamic_shapes(module):
        return Input.of(module)  # calling it takes more than its interface
    interfaces.save(digest, module)
    return Input(module, lambda: module, digest)


def for_devices(module: Module, count: int | None, custom_rule: CustomRule | None = None) -> Module:
    """A program with shardings is partitioned, if it is to run on several devices or has manual parts."""
    if not module.partitioning.is_automatic:
        return module
    from hlow.passes.sharding.spmd.partitioner import has_manual_parts, partition

    is_split = (count or launched_ranks() or 1) != 1 or has_manual_parts(module)
    return partition(module, custom_rule) if is_split else module


def _text_of(program: object) -> tuple[str | bytes, Callable[[], Module]]:
    """A program's text, and a function that parses it."""
    if isinstance(program, os.PathLike):
        from hlow.frontends.files import parse_bytes, read_bytes

        data = read_bytes(program)
        return data, functools.partial(parse_bytes, data, os.fspath(program))
    if not isinstance(program, str):
        hint = "; hlow.lower makes a module of a JAX function" * callable(program)
        raise ArgumentError(f"a program is a Module, text or a Path, not {type(program).__name__}{hint}")
    if "\n" not in program and os.path.isfile(program):
        raise ArgumentError(f"a string is a program's text; to compile the file {program}, pass it as a Path")
    return program, functools.partial(_parse, program)


def _parse(text: str) -> Module:
    from hlow.frontends import parse

    return parse(text)


@dataclass
class Build:
    """A program with no symbolic sizes, to be compiled for its host's device."""

    input: Input
    options: Options
    host: Host
    donated: frozenset[int] = frozenset()  # the inputs that it may overwrite
    replicas: Replicas | None = None

    @cached
    def compilation(self) -> Compilation:
        from hlow.backends.compilation import Compilation

        lower_collectives = self.replicas.lowering(self.host.device, self.options) if self.replicas else None
        return Compilation(self.input.module(), self.options, self.host, self.donated, lower_collectives)

    def load(self) -> Compiled:
        with store.switched(keys.is_wanted(self.options)):
            if self.host.device == "cpu":
                image = self.cpu_image()
                compiled = image.for_python(self.linked(image), self.donated)
            else:
                compiled = backend_of(self.host.device).compile(self.compilation)
        if self.input.text_digest or (dynamic := self.compilation.dynamic) is None:
            return compiled
        names = [spec.name for spec in ProgramSignature(self.input.interface).inputs]
        return Compiled(functools.partial(_run_padded, compiled.run, dynamic, names))

    def linked(self, image: Image) -> LoadedProgram:
        program = image.linked(self.options, self.host)
        if self.replicas:
            self.replicas.adopt(program, image.program.requests)
        return program

    def cpu_image(self) -> Image:
        """Machine code from the cache; or else from the pipeline, and then saved."""
        from hlow.backends.cpu.backend import BACKEND
        from hlow.runtime.cache import images

        digest = self._digest() if keys.is_wanted(self.options) else None
        if digest is None:
            return BACKEND.image(self.compilation)
        key = images.key_for((digest, sorted(self.donated)), self.options)
        if cache_hit := images.lookup(key, lambda: self.compilation.normal_form):
            return cache_hit
        image = BACKEND.image(self.compilation)
        images.save(key, image, self.compilation.normal_form)
        return image

    def _digest(self) -> str | None:
        return self.input.text_digest or keys.program_digest(self.compilation.normal_form)


def _run_padded(run: Runner, dynamic: DynamicSignature, names: Sequence[str], *arguments: Any) -> tuple[Any, ...]:
    on_host = [np.asarray(x) if shape.dynamic else x for x, shape in zip(arguments, dynamic.inputs)]
    return dynamic.crop_results(run(*dynamic.pad_arguments(on_host, names)))
