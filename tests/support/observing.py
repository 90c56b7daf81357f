"""The values that the interpreter computes on the way to a result."""

import numpy as np

from hlow.interpreter import prepare
from hlow.ir.host_calls import HostServices
from hlow.ir.trees import map_leaves


def observed(entry, arguments):
    """Each instruction that runs, with its value, in order."""
    seen = []

    def recording(node, function):
        def run(*operands):
            value = function(*operands)
            seen.append((node, value))
            return value

        return run

    prepare(entry, HostServices(), recording)(*map_leaves(np.asarray, tuple(arguments)))
    return seen
