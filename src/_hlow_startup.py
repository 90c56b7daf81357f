"""Under mpiexec, have `import jax` register hlow's cluster: `jax.distributed.initialize()` comes before any plug-in.

`hlow.pth` imports this as Python starts. It is outside the package, so that a process without JAX imports no more.
"""

import importlib
import sys

_TRIGGER = "jax.distributed"  # imported by `import jax`, after the clusters


class _Hook:
    """It finds no module. JAX cannot simply be imported here, since a script may configure it first."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == _TRIGGER:
            importlib.import_module("hlow.jax.internals.cluster")


if _TRIGGER in sys.modules:
    _Hook.find_spec(_TRIGGER)
else:
    sys.meta_path.insert(0, _Hook)
