"""The `cpu` device. In XLA: CpuExecutable."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hlow.backends.backend import Backend, Compiled, Runner
from hlow.backends.cpu.runtime.abi import CpuProgram
from hlow.backends.cpu.runtime.entry import EntryPoint
from hlow.backends.cpu.runtime.loader import LoadedProgram
from hlow.ir import Shape
from hlow.ir.host_calls import HostServices
from hlow.ir.trees import Array
from hlow.llvm.processors import host_target
from hlow.llvm.runtime_functions import address_in
from hlow.options import Options

if TYPE_CHECKING:
    from hlow.backends.compilation import Compilation
    from hlow.backends.cpu.pipeline import CpuCode


class Image(NamedTuple):
    """A program's machine code, and all else that loading it takes. It holds no address, so it can be cached."""

    program: CpuProgram
    objects: list[bytes]
    inputs: Sequence[Shape]
    outputs: Sequence[Shape]
    donations: dict[int, int]  # for each output that lives in a donated input's memory, that input

    def linked(self, options: Options, host: HostServices) -> LoadedProgram:
        return LoadedProgram(self.program, host_target(options.cpu), options, host, self.objects)

    def for_python(self, linked: LoadedProgram, donated: Collection[int]) -> Compiled:
        entry = EntryPoint(linked, self.inputs, self.outputs, self.donations)
        if donated:
            return Compiled(functools.partial(_run_donating, entry.trusting(), donated))
        return Compiled(entry.trusting(), entry.checking)


class Cpu(Backend):
    def devices(self) -> list[str]:
        return ["cpu"]

    def generate(self, compilation: Compilation) -> CpuCode:
        from hlow.backends.cpu import pipeline  # a cache hit does without it, and it is slow to import

        return pipeline.generate(compilation, host_target(compilation.options.cpu))

    def image(self, compilation: Compilation) -> Image:
        from hlow.backends.cpu import pipeline

        code, objects = pipeline.machine_code(compilation, host_target(compilation.options.cpu))
        return Image(code.program, objects, *compilation.signature, code.plan.donations)

    def generic_image(self, compilation: Compilation, *, is_hot: bool) -> Image | None:
        """For a small program, one with no machine code of its own."""
        from hlow.backends.cpu.generic import generic_program

        program = generic_program(compilation, host_target(), is_hot=is_hot)
        return Image(program, [], *compilation.signature, {}) if program else None

    def compile(self, compilation: Compilation) -> Compiled:
        image = self.image(compilation)
        return image.for_python(image.linked(compilation.options, compilation.host), compilation.donated)


def _run_donating(run: Runner, donated: Collection[int], *arguments: Array) -> tuple[Any, ...]:
    """A donated array that cannot be overwritten without harm is copied."""
    shared = _overlapping(arguments)
    copied = {i for i in donated if i in shared or not arguments[i].flags.writeable}
    return run(*(x.copy() if i in copied else x for i, x in enumerate(arguments)))


def _overlapping(arrays: Sequence[Array]) -> set[int]:
    """The numbers of the contiguous arrays that share memory with another."""
    found: set[int] = set()
    reach = furthest = 0
    for start, i in sorted((address_in(x), i) for i, x in enumerate(arrays) if x.size):
        if start < reach:
            found |= {i, furthest}
        if start + arrays[i].nbytes > reach:
            reach, furthest = start + arrays[i].nbytes, i
    return found


BACKEND = Cpu()
