"""Loading a compiled program: JIT linking, and filling in its context."""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlow.backends.cpu import tuning
from hlow.backends.cpu.runtime import blas_threads, steps
from hlow.backends.cpu.runtime.abi import CpuProgram, Slot
from hlow.backends.cpu.runtime.allocator import LARGEST
from hlow.backends.cpu.runtime.context import ProgramSettings
from hlow.backends.cpu.runtime.invocation import call_host, invoke, poll
from hlow.backends.cpu.runtime.realignment import realign
from hlow.backends.cpu.runtime.thread_pool import MOST_THREADS, parallel_for
from hlow.buffers.alignment import ALIGNMENT, aligned
from hlow.ir import Shape
from hlow.ir.host_calls import INITIAL_RNG_STATE, CallSite, HostServices
from hlow.ir.trees import Array
from hlow.llvm.linker import Library, link
from hlow.llvm.runtime_functions import WORD, address_in, addresses_of
from hlow.llvm.structs import Words, words_at
from hlow.llvm.target import Target
from hlow.options import Options
from hlow.system.capsules import pointer_in
from hlow.system.resources import usable_threads


class LoadedProgram:
    """While this lasts, `invoke` may be called on the address of its `settings`, from any number of threads."""

    def __init__(
        self, program: CpuProgram, target: Target, options: Options, host: HostServices, objects: Sequence[bytes] = ()
    ) -> None:
        """`objects` are the program's machine code, if that has been generated already."""
        sites = list(map(host.bind, program.requests))
        self.has_state = any(site.has_state for site in sites)
        exposed = program.exposed if any(site.native[0] for site in sites) else ()
        if program.generic_calls:
            library, (run, *functions) = None, steps.load(program.generic_kernels)
        else:
            library = Library(objects, [program.entry]) if objects else link(program.text, target, [program.entry])
            run, functions = library.address(program.entry), list(map(_imported, program.imports))
        seen = {number for space, number, _ in exposed if space == "CONSTANT"}
        constants = [_aligned(constant, is_needed=i in seen) for i, constant in enumerate(program.constants)]
        addresses, imports = Words(map(address_in, constants)), Words(functions)
        natives, server = Words(word for site in sites for word in site.native), functools.partial(_serve, sites)
        processors = min(max(options.threads, usable_threads()), MOST_THREADS)
        threads = min(options.threads or processors, processors)
        self.settings = settings = ProgramSettings.new(
            run=run,
            scratch_bytes=_padded(program.scratch_bytes),
            local_bytes=_padded(program.local_bytes),
            threads=threads if program.is_parallel else 1,
            blas_threads=threads,
            processors=processors,
            is_brief=program.is_brief,
            flushes=options.flush_subnormals,
            natives=natives.address,
            server=id(server),
        )
        realignment = realign(settings, exposed)
        ctypes.c_int64.from_address(settings.random_state).value = INITIAL_RNG_STATE
        services = addresses_of(parallel_for, call_host, poll, invoke)
        context = {
            **dict(zip((Slot.PARALLEL_FOR, Slot.CALL_HOST, Slot.POLL), services)),
            Slot.CONSTANTS: addresses.address,
            Slot.IMPORTS: imports.address,
            Slot.RANDOM_STATE: settings.random_state,
            Slot.PROGRAM: settings.address,
            Slot.USE_BLAS: blas_threads.prepare() if program.imports else 0,
        }
        for slot, word in context.items():
            ctypes.c_int64.from_address(settings.context + slot * WORD).value = word
        self._memory: list[object] = [library, constants, addresses, imports, natives, server, realignment]

    def keep(self, *things: object) -> None:
        """Keep what its settings have been made to point to."""
        self._memory += things


def array_at(address: int, shape: Shape) -> Array:
    """A view of memory that something else owns."""
    if not shape.size:
        return np.empty(shape.dims, shape.dtype.numpy)
    return np.asarray(_Bytes(address, shape.nbytes)).view(shape.dtype.numpy).reshape(shape.dims)


class _Bytes:
    def __init__(self, address: int, nbytes: int) -> None:
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": (address, False)}


def _serve(sites: Sequence[CallSite], number: int, addresses: int, error: int) -> None:
    site = sites[number]
    if error:
        site.raise_error(error)
    places = zip(words_at(addresses, len(site.shapes)), site.shapes)
    site([np.asarray(_Bytes(address, shape.nbytes)) for address, shape in places])


def _imported(name: str) -> int:
    library, _, function = name.partition(".")
    return pointer_in(importlib.import_module(f"scipy.linalg.cython_{library}").__pyx_capi__[function])


def _aligned(constant: np.ndarray[Any, Any], *, is_needed: bool) -> Array:
    """The constant, starting on a cache line, so that no vector load straddles two."""
    is_worth_aligning = is_needed or ALIGNMENT < constant.nbytes <= tuning.LARGEST_REALIGNED_BYTES
    if not is_worth_aligning or address_in(constant) % ALIGNMENT == 0:
        return np.require(constant, requirements=["C", "A"])
    memory = np.empty(constant.nbytes + ALIGNMENT, np.uint8)
    copy: Array = memory[-address_in(memory) % ALIGNMENT :][: constant.nbytes].view(constant.dtype)
    copy[:] = constant.reshape(-1)
    return copy


def _padded(nbytes: int) -> int:
    """Whole cache lines. What could never be allocated stays so, but does not overflow a word."""
    return min(aligned(nbytes), LARGEST // MOST_THREADS)
