"""Running a Python script on hlow, as `python SCRIPT ARGS` would, while a tool watches its programs."""

from __future__ import annotations

import builtins
import contextvars
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from hlow.cli.output import show_notice, show_verdict
from hlow.cli.parameters import save_texts
from hlow.errors import ArgumentError, UnsupportedError
from hlow.frontends.files import read_bytes
from hlow.runtime.devices import choose_device
from hlow.system.files import STANDARD_OUTPUT, Outputs

if TYPE_CHECKING:
    from hlow.jax.watching import Watcher

_STANDARD_ERROR = 2
_INTERRUPTED = 130


def is_script(file: str, options_for_programs: dict[str, object]) -> bool:
    """The options are those that mean nothing for a script. Each is None unless it was given."""
    if not file.endswith(".py"):
        return False
    if given := [name for name, value in options_for_programs.items() if value is not None]:
        raise ArgumentError(f"{given[0]} does not apply to a script; put the script's own options after --")
    return True


def run(script: str, arguments: Sequence[str], device: str | None) -> NoReturn:
    from hlow.jax.watching import Watcher

    sys.exit(_watched(script, arguments, device, Watcher()))


def inspect(script: str, arguments: Sequence[str], as_json: bool, html: Path | None, *, is_timed: bool) -> NoReturn:
    from hlow.jax.scripts.census import Census
    from hlow.tools.inspection.script_report import ScriptReport

    # The script may change the folder, and may read any file that an argument names.
    inputs = [os.path.abspath(path) for path in (script, *arguments) if os.path.isfile(path)]
    outputs = Outputs([html.absolute()] if html else [], inputs=[*inputs, STANDARD_OUTPUT])
    census = Census(is_timed=is_timed)
    with _printing_to_standard_error() if as_json else nullcontext():
        status = _watched(script, arguments, "cpu" if is_timed else None, census)
    report = ScriptReport(script, census.variants, is_timed=is_timed)
    try:
        save_texts(outputs, [report.html()] if html else [])
    finally:  # the run may have been long
        print(json.dumps(report.data(), indent=1) if as_json else report)
    sys.exit(status)


def check(script: str, arguments: Sequence[str], device: str | None, tolerance: float | None) -> NoReturn:
    from hlow.jax.scripts.comparison import Comparer
    from hlow.tools.check.script_report import has_passed, report_lines

    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # XLA's side needs each program as JAX lowers it
    comparer = Comparer(tolerance)
    with tempfile.TemporaryDirectory() as empty_cache:  # or hlow would seem to compile in no time
        os.environ["HLOW_CACHE_DIR"] = empty_cache
        status = _watched(script, arguments, device, comparer)
    for line in report_lines(script, comparer.findings, has_finished=not status):
        show_verdict(line)
    sys.exit(status or int(not has_passed(comparer.findings)))


def _watched(script: str, arguments: Sequence[str], device: str | None, watcher: Watcher) -> Any:
    """The script's status, for `sys.exit`."""
    from hlow.jax.internals import request
    from hlow.jax.watching import watching

    source, process, streams = read_bytes(script), os.getpid(), (sys.stdout, sys.stderr)
    if find_spec("jax") is None:
        raise UnsupportedError('a script needs JAX: pip install ".[jax]" in hlow\'s folder')
    os.environ["HLOW_DEVICE"] = choose_device(device)
    request()
    with watching(watcher):
        # In a new context, so that no line of hlow's progress mixes with the script's output.
        status = contextvars.Context().run(_as_main, script, source, arguments)
    if os.getpid() != process:  # a child that the script forked has no report to give
        sys.exit(status)
    sys.stdout, sys.stderr = streams
    if not watcher.program_count and not status:
        show_notice("hlow compiled no program; does the script do its work in other processes?")
    return status


def _as_main(script: str, source: bytes, arguments: Sequence[str]) -> Any:
    """Unlike `runpy`, this leaves the script as `__main__` for its threads and exit handlers."""
    path = os.path.abspath(script)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=path, __loader__=SourceFileLoader("__main__", path), __builtins__=builtins)
    sys.argv = [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(main))
    except SystemExit as exit:
        return exit.code
    except BaseException as error:
        own_frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(own_frames), own_frames)
        return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return 0


@contextmanager
def _printing_to_standard_error() -> Iterator[None]:
    """So that standard output holds only JSON."""
    saved = os.dup(STANDARD_OUTPUT)
    os.dup2(_STANDARD_ERROR, STANDARD_OUTPUT)
    try:
        yield
    finally:
        print(end="", flush=True)
        os.dup2(saved, STANDARD_OUTPUT)
        os.close(saved)
