"""LLVM's passes and code generator: from text to an object file or assembly, for any target. In XLA: IrCompiler."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hlow.errors import UnsupportedError
from hlow.llvm.binding import binding
from hlow.llvm.builder import COLD
from hlow.llvm.processors import host_features, host_target
from hlow.llvm.target import Target
from hlow.system.forks import hold_while_forking

_INTRINSIC = re.compile(r"@llvm\.([\w.]+)")
_VECTOR = re.compile(r"<\d+ x ")
_ARCHITECTURES = {"x86": ("x86_64",), "aarch64": ("aarch64", "arm64"), "nvvm": ("nvptx",), "amdgcn": ("amdgcn",)}
# What an x86 intrinsic needs, by how its name goes on; the first match decides.
_X86_NEEDS = {
    "avx512.vpdp": "avx512vnni",
    "avx512bf16.": "avx512bf16",
    "avx512.": "avx512f",
    "avx2.": "avx2",
    "avx.": "avx",
    "fma.": "fma",
    "vcvtps2ph": "f16c",
    "bmi.": "bmi2",
    "sse41.": "sse4.1",
    "ssse3.": "ssse3",
}
_NEEDS_LIBM = frozenset({"exp", "exp2", "exp10", "log", "log2", "log10", "pow", "sin", "cos", "tan", "tanh", "atan2"})

_IDLE_MACHINES: dict[tuple[Target, int], list[tuple[Any, bytes]]] = {}


def emit_object(text: str, target: Target, *, optimise: bool = True) -> bytes:
    """A relocatable object file. Without `optimise`, it is made several times sooner and runs slower."""
    return _emit(text, target, optimise=optimise, is_object=True)


def emit_assembly(text: str, target: Target) -> str:
    """Assembly text; for an NVIDIA GPU, PTX."""
    return _emit(text, target, optimise=True, is_object=False).decode()


def _emit(text: str, target: Target, *, optimise: bool, is_object: bool) -> bytes:
    """Threads can do this at the same time, each with a context and a target machine of its own.

    LLVM's objects are bare pointers here, since Ctrl-C can make llvmlite's wrappers free them twice.
    """
    _check_intrinsics(text, target)
    error = ctypes.c_char_p()
    with _machine(target, _level(text, target, optimise)) as (machine, layout):
        context = _brief("ContextCreate")()
        try:
            module = _long("ParseAssembly")(context, text.encode(), error)
            assert module, error.value
            _brief("SetTarget")(module, target.triple.encode())
            _brief("SetDataLayout")(module, layout)
            is_invalid = _long("VerifyModule")(module, error)
            assert not is_invalid, error.value
            _brief("DisposeString")(error)  # an empty one
            if optimise or COLD not in text:
                _run_passes(module, machine)
            buffer = _long("TargetMachineEmitToMemory")(machine, module, is_object, ctypes.c_char_p())
        finally:
            _brief("ContextDispose")(context)  # and with it the module
    assert buffer, f"LLVM cannot write this kind of file for {target.triple}"
    data = ctypes.string_at(_brief("GetBufferStart")(buffer), _brief("GetBufferSize")(buffer))
    _brief("DisposeMemoryBuffer")(buffer)
    return data


def _level(text: str, target: Target, optimise: bool) -> int:
    """At level 0, AArch64 has another instruction selector, which aborts or never ends on some vectors."""
    if optimise:
        return 2 if target.is_gpu else 1
    return 0 if target.is_x86 or not _VECTOR.search(text) else 1


def _long(name: str) -> Any:
    """One of llvmlite's functions, without the one lock that it holds during every call."""
    return getattr(binding().ffi.lib, f"LLVMPY_{name}")._cfn


@functools.cache
def _brief(name: str) -> Any:
    """The same, but keeping the GIL: while another thread runs Python, getting that back takes 5 milliseconds."""
    function = _long(name)
    return ctypes.cast(function, ctypes.PYFUNCTYPE(function.restype, *function.argtypes or ()))


def _run_passes(module: Any, machine: Any) -> None:
    """Kernels come vectorised, with CSE and LICM done: all that is left is to inline, and to promote allocas."""
    passes, options = _brief("CreateNewModulePassManager")(), _brief("CreatePipelineTuningOptions")()
    for name in "AlwaysInliner", "GlobalDCE", "SROA", "SimplifyCFG":
        _brief(f"module_Add{name}Pass")(passes)
    builder = _brief("CreatePassBuilder")(machine, options)  # for one run, which leaves pointers to its stack there
    _long("RunNewModulePassManager")(passes, module, builder)
    _brief("DisposePassBuilder")(builder)
    _brief("DisposePipelineTuningOptions")(options)
    _brief("DisposeNewModulePassManger")(passes)  # llvmlite's spelling


@contextmanager
def _machine(target: Target, level: int) -> Iterator[tuple[Any, bytes]]:
    """A target machine that no other thread is using, and its data layout. They are kept: a first use is slow."""
    idle = _IDLE_MACHINES.setdefault((target, level), [])
    try:
        machine, layout = idle.pop()
    except IndexError:
        machine = _new_machine(target.triple, target.processor, target.features, level)
        layout = str(machine.target_data).encode()
    yield machine, layout
    idle.append((machine, layout))


def _new_machine(triple: str, processor: str, features: frozenset[str], level: int) -> Any:
    llvm = binding()
    initialise_llvm()
    # A virtual machine may lack some of what its processor's name implies.
    is_local = triple == host_target().triple
    lacking = [name for name, has in host_features().items() if is_local and not has and name not in features]
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=processor,
        features=",".join([f"-{name}" for name in lacking] + [f"+{name}" for name in sorted(features)]),
        opt=level,
        reloc="pic",
        codemodel="small",
    )


@functools.cache
def initialise_llvm() -> None:
    llvm = binding()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    # A fork waits for any other thread to leave LLVM, or the child could never compile.
    hold_while_forking(llvm.ffi.lib._lock)


def _check_intrinsics(text: str, target: Target) -> None:
    """LLVM ends the process when it meets an intrinsic that the target cannot select."""
    for name in set(_INTRINSIC.findall(text)):
        if not _is_selectable(name, target):
            raise UnsupportedError(f"{target.processor} ({target.triple}) has no instruction for llvm.{name}")


def _is_selectable(intrinsic: str, target: Target) -> bool:
    family, _, rest = intrinsic.partition(".")
    if not target.triple.startswith(_ARCHITECTURES.get(family, "")):
        return False
    if family == "x86":
        return next((need in target.features for start, need in _X86_NEEDS.items() if rest.startswith(start)), True)
    return family != "coro" and not (target.is_gpu and family in _NEEDS_LIBM)
