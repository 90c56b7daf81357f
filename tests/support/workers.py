"""Checks that may crash or hang, each run in a process that can be lost."""

import contextlib
import faulthandler
import multiprocessing
import traceback
from pathlib import Path

_PATIENCE = 180  # seconds, for one check


def outcome(check, *arguments):
    """What a check gives, which is None or a failure's kind and details. An exception is a failure too."""
    try:
        return check(*arguments)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}", str(error)[:300]


class Isolated:
    """Calls `check` in another process, and starts a new one whenever that dies."""

    def __init__(self, check, method="spawn"):
        self.check, self.method, self.process = check, method, None

    def __call__(self, *arguments):
        if self.process is None:
            self._start()
        try:
            self.connection.send(arguments)
            # A second at a time, so that time spent suspended does not count.
            if any(self.connection.poll(1) for _ in range(_PATIENCE)):
                return self.connection.recv()
            kind = "hang"
        except (EOFError, OSError):
            kind = "crash"
        return kind, f"exit status {self.close()}"

    def close(self):
        process, self.process = self.process, None
        if process:
            process.kill()
            process.join()
            return process.exitcode

    def _start(self):
        self.connection, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context(self.method)
        self.process = context.Process(target=_serve, args=(theirs, self.check), daemon=True)
        self.process.start()
        theirs.close()


def _serve(connection, check):
    faulthandler.disable()  # a crash is an outcome like any other
    with contextlib.suppress(EOFError):
        while True:
            connection.send(outcome(check, *connection.recv()))
