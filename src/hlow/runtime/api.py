"""`hlow.compile`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from hlow.errors import ArgumentError
from hlow.ir import Module
from hlow.options import Options
from hlow.replicas.launcher import launched_ranks
from hlow.runtime.cache import keys
from hlow.runtime.cache.outlines import outline_of
from hlow.runtime.compiling import compiling
from hlow.runtime.devices import choose_device
from hlow.runtime.executable import Executable
from hlow.runtime.signature import Signature


def compile(
    program: Module | str | os.PathLike[str],
    device: str | None = None,
    *,
    donate: int | str | Iterable[int | str] = (),
    replicas: int | None = None,
    **options: Any,
) -> Executable:
    """Compile a module, a program's text, or the file at a `Path`.

    `donate` has the names or positions of the arguments that a call may overwrite. The options are `Options`' fields.

    `replicas` is how many devices run it together: threads of this process, or under mpiexec the job's ranks. For a
    program with collectives, the default is the launcher's count, or else the count that the program declares.
    """
    donated = donate if isinstance(donate, Iterable) and not isinstance(donate, str) else [donate]
    chosen, is_alone = Options.resolve(**options), replicas is None and launched_ranks() is None
    with compiling():
        module = as_module(program, outlined=is_alone and choose_device(device) == "cpu" and keys.is_wanted(chosen))
        if is_alone and module.spread.devices == 1:
            return Executable(module, device, donated, chosen)
        from hlow.runtime.replicated import replicas_for

        team = replicas_for(module, replicas)
        if team and team.are_threads:  # several may be given one array, so none may overwrite it
            Signature(module).numbers_of(donated)  # a wrong name is still an error
            donated = ()
        return Executable(module, device, donated, chosen, team)


def as_module(program: object, *, outlined: bool = False) -> Module:
    """If `outlined`, a text that the cache knows is not parsed."""
    if isinstance(program, Module):
        return program
    if isinstance(program, os.PathLike):
        from hlow.frontends.files import parse_bytes, read_bytes

        data, path = read_bytes(program), os.fspath(program)
        return outline_of(data, lambda: parse_bytes(data, path)) if outlined else parse_bytes(data, path)
    if not isinstance(program, str):
        hint = "; hlow.lower makes a module of a JAX function" * callable(program)
        raise ArgumentError(f"a program is a Module, text or a Path, not {type(program).__name__}{hint}")
    if "\n" not in program and os.path.isfile(program):
        raise ArgumentError(f"a string is a program's text; to compile the file {program}, pass it as a Path")
    return outline_of(program, lambda: _parse(program)) if outlined else _parse(program)


def _parse(text: str) -> Module:
    from hlow.frontends import parse

    return parse(text)
