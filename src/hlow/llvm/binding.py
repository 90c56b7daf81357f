"""llvmlite, which is imported on first use. hlow calls below its public interface, so the release must be known."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hlow.errors import UnsupportedError

RELEASES = ("0.48", "0.49", "0.50")  # those that were tried, as in pyproject.toml; 0.47's LLVM rejects hlow's text


@functools.cache
def binding() -> Any:
    """`llvmlite.binding`."""
    import llvmlite

    if ".".join(llvmlite.__version__.split(".")[:2]) not in RELEASES:
        found = f"hlow needs llvmlite {RELEASES[0]} to {RELEASES[-1]}, and found {llvmlite.__version__}"
        raise UnsupportedError(f'{found}; run `pip install "llvmlite=={RELEASES[-1]}.*"`')
    import llvmlite.binding

    return llvmlite.binding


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
