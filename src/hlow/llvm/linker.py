"""JIT linking: object files, loaded into this process by LLVM's ORC. In XLA: JitCompiler."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from ctypes import c_bool, c_char_p, c_size_t, c_void_p

from hlow.errors import DeviceError, UnsupportedError
from hlow.llvm.binding import TEXT_PLACE, native, taken
from hlow.llvm.processors import host_features
from hlow.llvm.target import Target

_LIBRARIES_TO_AN_ENGINE = 32
_OBJECT_FILE, _OTHER_LIBRARY = 2, 3  # kinds of `_Part`; the library with no name is this process


class _Part(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_uint8), ("contents", c_char_p), ("nbytes", c_size_t))


class _Symbol(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("address", ctypes.c_uint64))


class _Engine:
    """An LLJIT, which goes with the last of its libraries."""

    def __init__(self) -> None:
        _initialise()
        create, error = native("CreateLLJITCompiler", c_void_p, c_void_p, c_bool, c_bool, TEXT_PLACE), c_char_p()
        # With JITLink: the older linker maps each section by itself, and aborts if a huge array comes between two.
        self.handle = create(None, False, True, error)
        assert self.handle, taken(error)
        weakref.finalize(self, native("LLJITDispose", None, c_void_p), self.handle).atexit = False


_FREE_DYLIBS: deque[tuple[_Engine, bytes]] = deque()  # an engine, and a name that none of its libraries has


class Library:
    """Object files, linked with each other and with this process. The code is unmapped when this is dropped."""

    def __init__(self, objects: Iterable[bytes], exports: Iterable[str], imports: Mapping[str, int] = {}) -> None:
        names, error = list(dict.fromkeys(exports)), c_char_p()
        parts = [_Part(_OTHER_LIBRARY, b"", 0), *(_Part(_OBJECT_FILE, bytes(each), len(each)) for each in objects)]
        listed = (_Part * len(parts))(*parts)
        given = (_Symbol * len(imports))(*(_Symbol(name.encode(), address) for name, address in imports.items()))
        wanted = (_Symbol * len(names))(*(_Symbol(name.encode()) for name in names))
        engine, name = _free_dylib()
        link = native("LLJIT_Link", c_void_p, c_void_p, c_char_p, *[c_void_p, c_size_t] * 3, TEXT_PLACE)
        tracker = link(engine.handle, name, listed, len(listed), given, len(given), wanted, len(wanted), error)
        if not tracker:  # LLVM has written the function's name to standard error
            raise UnsupportedError(f"the compiled code needs a function that this process lacks: {taken(error)}")
        # At exit the code stays, since another thread may still be in it.
        weakref.finalize(self, _unload, tracker, engine).atexit = False
        self._addresses: dict[str, int] = {name: symbol.address for name, symbol in zip(names, wanted)}

    def address(self, name: str) -> int:
        return self._addresses[name]


@functools.cache
def _initialise() -> None:
    for part in "Target", "AsmPrinter", "AsmParser":
        native(f"InitializeNative{part}")()


def _free_dylib() -> tuple[_Engine, bytes]:
    """An engine is slow to make, but keeps a little of every library until it goes itself: so each takes a few."""
    try:
        return _FREE_DYLIBS.pop()
    except IndexError:
        engine = _Engine()
        _FREE_DYLIBS.extend((engine, b"hlow%d" % i) for i in range(1, _LIBRARIES_TO_AN_ENGINE))
        return engine, b"hlow"


def _unload(tracker: int, engine: _Engine) -> None:
    """The engine is held until now."""
    error = c_char_p()
    has_failed = native("LLJIT_Dylib_Tracker_Dispose", c_bool, c_void_p, TEXT_PLACE)(tracker, error)
    assert not has_failed, taken(error)


def link(
    text: str, target: Target, exports: Iterable[str], imports: Mapping[str, int] = {}, *, optimise: bool = True
) -> Library:
    """Compile LLVM text and load it. It may call this process's functions, and those at the `imports` addresses."""
    return Library(objects_of(text, target, optimise=optimise), exports, imports)


def objects_of(text: str, target: Target, *, optimise: bool = True) -> list[bytes]:
    """Object files for this process."""
    from hlow.llvm.compile_queue import object_files  # a cache hit does without it

    check_runs_here(target)
    return object_files(text, target, optimise=optimise)


def check_runs_here(target: Target) -> None:
    if lacking := sorted(name for name in target.features if not host_features().get(name, True)):
        raise DeviceError(f"code for {target.processor} cannot run on this machine, which lacks {', '.join(lacking)}")
