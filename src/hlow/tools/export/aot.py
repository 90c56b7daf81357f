"""AOT compilation: a program as a C header, an object file and a shared library."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import Any

from hlow import driver
from hlow.analysis.dynamic_shapes import has_dynamic_shapes
from hlow.backends.compilation import Compilation
from hlow.backends.cpu import pipeline
from hlow.backends.cpu.runtime.thread_pool import MOST_THREADS
from hlow.buffers.thunks import Call, Switch, Thunk, sequences_in
from hlow.errors import ArgumentError, UnsupportedError
from hlow.ir import Module, Op
from hlow.ir.host_calls import HostServices
from hlow.llvm.machine_code import emit_object
from hlow.llvm.processors import named_target
from hlow.options import Options
from hlow.runtime.signature import ProgramSignature
from hlow.system.compiling import compiling
from hlow.system.files import Outputs
from hlow.system.progress import stage
from hlow.tools.export.features import checkable
from hlow.tools.export.header import header_for
from hlow.tools.export.ownership import is_exported, with_checksum
from hlow.tools.export.standalone import Standalone

_USUAL_MOST_THREADS = 32
_TRIPLE = re.compile(r"(x86_64|aarch64)(-\w+)?-linux(-gnu|-musl|-android\d*)?", re.ASCII)  # ELF, 64-bit pointers
_CALLBACK = re.compile(r"jax_callbacks_\d+|xla(_ffi)?(_partitioned)?_python_[cg]pu_callback")


def export(
    program: Module | str | os.PathLike[str],
    folder: str | os.PathLike[str],
    name: str = "model",
    *,
    triple: str = "",
    callbacks_fail: bool = False,
    **options: Any,
) -> list[Path]:
    """Write `NAME.h`, `NAME.o` and, if there is a linker, `libNAME.so`; and give their paths.

    The code is for this machine, unless `triple` or the option `cpu` names another. With `callbacks_fail`, a Python
    callback in a branch is taken to report an error: a run that reaches it returns a failure status. The option
    `threads` is the most that a run can use. A file is replaced only if an export wrote it, and it is unchanged.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ArgumentError(f"the name must be a C identifier, not {name!r}")
    if not isinstance(folder, str | os.PathLike) or "\0" in os.fsdecode(folder):
        raise ArgumentError(f"the folder must be a path, not {folder!r}")
    chosen = Options.resolve(**options)
    target = checkable(named_target(chosen.cpu, triple))
    if not _TRIPLE.fullmatch(target.triple):
        raise UnsupportedError(f"hlow exports for Linux, such as aarch64-linux-gnu, and not for {target.triple}")
    linker = _linker_for(target.triple)
    paths = [Path(folder, each) for each in (f"{name}.h", f"{name}.o", f"lib{name}.so")]
    inputs = [program] if isinstance(program, os.PathLike) else []
    outputs = Outputs(derived=dict.fromkeys(paths if linker else paths[:2], is_exported), inputs=inputs)
    module = driver.for_devices(driver.read(program).module(), 1)
    with compiling():
        _check_exportable(module, chosen)
        generated = pipeline.generate(Compilation(module, chosen, HostServices()), target)
        code = generated.program
        _check_calls(generated.plan.thunks, callbacks_fail, in_branch=False)
        threads = min(chosen.threads or _USUAL_MOST_THREADS, MOST_THREADS) if code.is_parallel else 1
        standalone = Standalone(name, code, target, threads, chosen.flush_subnormals)
        with stage("machine code"):
            image = emit_object(standalone.text(), target)
    contents = [header_for(standalone, ProgramSignature(module)).encode("ascii"), image]
    if linker and (library := _shared_library(linker, image, standalone, paths[2].name)):
        contents.append(library)
    return _write(outputs, paths, contents)


def _check_exportable(module: Module, options: Options) -> None:
    if options.trap_nans:
        raise UnsupportedError("the option trap_nans needs Python, so it cannot be exported")
    if module.partitioning.devices > 1:
        raise UnsupportedError(f"{module.name} is for {module.partitioning.devices} devices, so it cannot be exported")
    if module.specialize or has_dynamic_shapes(module):
        raise UnsupportedError(f"{module.name} has sizes that are not fixed, so it cannot be exported")


def _check_calls(thunks: list[Thunk], callbacks_fail: bool, *, in_branch: bool) -> None:
    for thunk in thunks:
        for sequence in sequences_in(thunk):
            _check_calls(sequence, callbacks_fail, in_branch=in_branch or isinstance(thunk, Switch))
        if isinstance(thunk, Call) and thunk.node.op is Op.HOST_CALL:
            node = thunk.node.attrs["request"].root
            target = node.attrs.get("custom_call_target", "")
            is_callback = bool(_CALLBACK.fullmatch(target))
            if is_callback and in_branch and callbacks_fail:
                continue
            what = f'the custom call "{target}"' if target else node.op
            reason = "a JAX callback needs Python" if is_callback else f"{what} needs hlow's runtime"
            message = f"{reason}, so it cannot be exported"
            if is_callback and in_branch:
                message += "; if it only reports an error, use callbacks_fail (--callbacks-fail)"
            raise UnsupportedError(message, node.span)


def _write(outputs: Outputs, paths: list[Path], contents: list[bytes]) -> list[Path]:
    """There may be no contents for the last path, the library's."""
    written, library = paths[: len(contents)], paths[-1]
    with outputs.replacing(written) as drafts:
        library.parent.mkdir(parents=True, exist_ok=True)
        for draft, data in zip(drafts, contents):
            draft.write_bytes(with_checksum(data))
    if library not in written and library.exists():
        warnings.warn(f"{library} may be from an earlier export, and so not match the new header", stacklevel=3)
    return written


def _linker_for(triple: str) -> str | None:
    architecture = triple.partition("-")[0]
    is_native = (platform.machine(), platform.system()) == (architecture, "Linux")
    return shutil.which("cc" if is_native else f"{architecture}-linux-gnu-gcc")


def _shared_library(linker: str, image: bytes, standalone: Standalone, name: str) -> bytes | None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.o").write_bytes(image)
        # It is never unloaded, since its threads outlast any call.
        flags = ["-shared", f"-Wl,-soname,{name},-z,nodelete", *standalone.libraries]
        done = subprocess.run([linker, "model.o", "-o", name, *flags], cwd=folder, capture_output=True, text=True)
        if done.returncode == 0:
            return Path(folder, name).read_bytes()
    warnings.warn(f"{name} could not be linked: {done.stderr.strip()}", stacklevel=3)
    return None
