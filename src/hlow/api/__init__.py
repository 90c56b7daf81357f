"""`hlow.compile`, and the `Executable` that it gives."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from hlow import driver
from hlow.api.executable import Executable
from hlow.ir import Module
from hlow.options import Options
from hlow.runtime.cache import keys
from hlow.runtime.devices import choose_device
from hlow.runtime.signature import ProgramSignature
from hlow.system.compiling import compiling
from hlow.system.launcher import launched_ranks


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
    chosen = Options.resolve(**options)
    is_alone = replicas is None and launched_ranks() is None
    with compiling():
        given = driver.read(program, uses_cache=is_alone and choose_device(device) == "cpu" and keys.is_wanted(chosen))
        if is_alone and given.interface.partitioning.devices == 1:
            return Executable(given, device, donated, chosen)
        from hlow.runtime.collectives.replicas import replicas_for

        given = driver.Input.of(driver.for_devices(given.module(), replicas))
        copies = replicas_for(given.module(), replicas)
        if copies and copies.are_threads:  # several may be given one array, so none may overwrite it
            ProgramSignature(given.interface).numbers_of(donated)  # a wrong name is still an error
            donated = ()
        return Executable(given, device, donated, chosen, copies)
