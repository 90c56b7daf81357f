"""JIT linking: object files, loaded into this process by LLVM's ORC. In XLA: JitCompiler."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from hlow.errors import DeviceError, UnsupportedError
from hlow.llvm.binding import binding, close_once
from hlow.llvm.compile_queue import object_files
from hlow.llvm.machine_code import initialise_llvm
from hlow.llvm.processors import host_features
from hlow.llvm.target import Target

_LIBRARIES_TO_AN_ENGINE = 32
_FREE_DYLIBS: deque[tuple[Any, str]] = deque()  # an engine, and a name that none of its libraries has


class Library:
    """Object files, linked with each other and with this process. The code is unmapped when this is dropped."""

    def __init__(self, objects: Iterable[bytes], exports: Iterable[str], imports: Mapping[str, int] = {}) -> None:
        initialise_llvm()
        builder = binding().JITLibraryBuilder().add_current_process()
        for image in objects:
            builder.add_object_img(image)
        for name in exports:
            builder.export_symbol(name)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        engine, name = _free_dylib()
        try:
            self._symbols = builder.link(engine, name)
        except RuntimeError as error:  # LLVM has written the function's name to standard error
            raise UnsupportedError(f"the compiled code needs a function that this process lacks: {error}") from None
        # At exit the code stays, since another thread may still be in it.
        weakref.finalize(self, _unload, self._symbols, engine).atexit = False

    def address(self, name: str) -> int:
        return int(self._symbols[name])


def _free_dylib() -> tuple[Any, str]:
    """An engine is slow to make, but keeps a little of every library until it goes itself: so each takes a few."""
    try:
        return _FREE_DYLIBS.pop()
    except IndexError:
        # LLVM's older linker maps each section by itself, and aborts if a huge array comes between two of them.
        engine = binding().create_lljit_compiler(use_jit_link=True)
        _FREE_DYLIBS.extend((engine, f"hlow{i}") for i in range(1, _LIBRARIES_TO_AN_ENGINE))
        return engine, "hlow"


def _unload(symbols: Any, engine: Any) -> None:
    """The engine is held until now, and goes with the last of its libraries."""
    close_once(symbols)


def link(
    text: str, target: Target, exports: Iterable[str], imports: Mapping[str, int] = {}, *, optimise: bool = True
) -> Library:
    """Compile LLVM text and load it. It may call this process's functions, and those at the `imports` addresses."""
    return Library(objects_of(text, target, optimise=optimise), exports, imports)


def objects_of(text: str, target: Target, *, optimise: bool = True) -> list[bytes]:
    """Object files for this process."""
    check_runs_here(target)
    return object_files(text, target, optimise=optimise)


def check_runs_here(target: Target) -> None:
    if lacking := sorted(name for name in target.features if not host_features().get(name, True)):
        raise DeviceError(f"code for {target.processor} cannot run on this machine, which lacks {', '.join(lacking)}")
