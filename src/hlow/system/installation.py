"""The system that hlow is on, where its files are, and when the first was read, so that the cache can see a change."""

import os
import sys
import time

from hlow.errors import UnsupportedError

FOLDER = os.path.dirname(os.path.dirname(__file__))
IMPORTED_AT = time.time_ns()


def check_system() -> None:
    """For the first use of hlow. `import hlow` is not one, since JAX does that wherever hlow is installed."""
    if sys.platform in ("win32", "cygwin"):
        raise UnsupportedError("hlow does not support Windows; run it under WSL, which is Linux")
