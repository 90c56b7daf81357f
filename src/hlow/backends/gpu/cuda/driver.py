"""The driver for NVIDIA's GPUs: a device, with PTX modules, library calls and CUDA graphs."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from hlow.backends.gpu.cuda import graphs
from hlow.backends.gpu.cuda.api import call
from hlow.backends.gpu.cuda.device import CudaDevice
from hlow.backends.gpu.cuda.libraries import Libraries
from hlow.backends.gpu.cuda.modules import CudaModule
from hlow.backends.gpu.descriptions import ProblemDescription
from hlow.backends.gpu.emitters.signature import KernelSignature
from hlow.backends.gpu.runtime.commands import Command, with_command_buffers
from hlow.backends.gpu.runtime.driver import Function, LibraryKernel, PtxKernel
from hlow.ir import Node
from hlow.llvm.code_cache import cached_code
from hlow.llvm.machine_code import emit_assembly


class Cuda(CudaDevice):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self._libraries = Libraries(self)
        self._setters = functools.cache(lambda: CudaModule(self, self._ptx(graphs.SETTERS_TEXT), None))

    def load(self, text: str, kernels: Sequence[KernelSignature]) -> list[Function]:
        module = CudaModule(self, self._ptx(text), None)
        return [module.function(x.name, (*x.grid, 1), (x.threads, 1, 1), 0) for x in kernels]

    def _ptx(self, text: str) -> str:
        """NVIDIA's driver has a cache of its own, for the step from this to machine code."""
        return cached_code(lambda: [emit_assembly(text, self.target).encode()], text, self.target, "PTX")[0].decode()

    def load_ptx(self, kernel: PtxKernel) -> Function:
        module = CudaModule(self, kernel.text, kernel.span)
        return module.function(kernel.name, kernel.grid, kernel.block, kernel.shared_bytes)

    def library_kernel(self, node: Node) -> LibraryKernel | None:
        with self.current():
            return self._libraries.kernel_for(node)

    def accepts(self, description: ProblemDescription) -> bool:
        with self.current():
            return self._libraries.algorithm_for(description) is not None

    def with_command_buffers(self, commands: Sequence[Command], bases: int) -> Sequence[Command]:
        if call("cuDriverGetVersion") < graphs.OLDEST_DRIVER:
            return commands
        return with_command_buffers(commands, functools.partial(graphs.Graph, self, self._setters), bases)
