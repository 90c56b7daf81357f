"""llvmlite, which is imported on first use. hlow calls below its public interface, so the release must be known."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from hlow.errors import UnsupportedError
from hlow.system import memory
from hlow.system.background import in_background

RELEASES = ("0.48", "0.49", "0.50")  # those that were tried, as in pyproject.toml; 0.47's LLVM rejects hlow's text
TEXT_PLACE = ctypes.POINTER(ctypes.c_char_p)


@functools.cache
def binding() -> Any:
    """`llvmlite.binding`."""
    _library()
    import llvmlite.binding

    return llvmlite.binding


@functools.cache
def native(name: str, returns: Any = None, *takes: Any) -> Any:
    """One of llvmlite's C functions. It keeps the GIL, so it needs no lock, and no fork can come in the middle of it.

    These are enough to load code from the cache. To import `llvmlite.binding` would be a quarter of such a start.
    """
    return ctypes.PYFUNCTYPE(returns, *takes)((f"LLVMPY_{name}", _library()))


def text_from(name: str) -> str:
    """What a function gives through its only argument. Empty if it gives nothing."""
    text = ctypes.c_char_p()
    native(name, None, TEXT_PLACE)(text)
    return taken(text)


def taken(text: ctypes.c_char_p) -> str:
    """The contents of a string that llvmlite made, which is freed."""
    contents = (text.value or b"").decode(errors="replace")
    native("DisposeString", None, ctypes.c_char_p)(text)
    return contents


@functools.cache
def _library() -> ctypes.CDLL:
    import llvmlite

    if ".".join(llvmlite.__version__.split(".")[:2]) not in RELEASES:
        found = f"hlow needs llvmlite {RELEASES[0]} to {RELEASES[-1]}, and found {llvmlite.__version__}"
        raise UnsupportedError(f'{found}; run `pip install "llvmlite=={RELEASES[-1]}.*"`')
    library = ctypes.CDLL(_library_path())
    # Loading LLVM has touched pages all over its 150 MB, few of which any compile needs.
    memory.page_out_when_idle(ctypes.cast(library.LLVMPY_ContextCreate, ctypes.c_void_p).value or 0)
    memory.release()
    return library


def _library_path() -> str:
    import llvmlite.utils

    return os.path.join(os.path.dirname(llvmlite.__file__), "binding", llvmlite.utils.get_library_name())


def preloading() -> AbstractContextManager[object]:
    """Load LLVM on another thread while the block runs. Unlike Python's own `dlopen`, this lets go of the GIL."""
    load = functools.partial(ctypes.CDLL(None).dlopen, os.fsencode(_library_path()), os.RTLD_NOW | os.RTLD_LOCAL)
    return in_background(load, goes_first=True)


@contextmanager
def pass_builder(machine: Any) -> Iterator[Any]:
    """A builder for one run of a pass manager: a run leaves pointers to its own stack there. llvmlite leaks 1.5 kB."""
    llvm = binding()
    builder = llvm.PassBuilder(machine, llvm.create_pipeline_tuning_options(speed_level=0))
    yield builder
    close_once(builder)


def close_once(wrapper: Any) -> None:
    """llvmlite's own `close` frees first and forgets second, so after Ctrl-C its finaliser may free again."""
    wrapper._owned = True
    wrapper._dispose()
    wrapper.detach()
