"""JAX programs that are slow on demand, so that a test knows what is queued without timing anything."""

import ctypes

import jax
import numpy as np

import hlow
from hlow.backends.cpu.runtime.context import ProgramSettings
from hlow.ir.dtypes import S32
from hlow.jax.internals import executables
from hlow.llvm.runtime_functions import address_of, immortal


def on_hlow(x):
    return jax.device_put(np.asarray(x, np.float32), jax.devices("hlow")[0])


def native_of(compiled):
    return executables._origins[id(compiled.runtime_executable())].loaded.native


class Gated:
    """A function of four floats that counts as long. Each run first waits for `open`, or for so many milliseconds."""

    def __init__(self, function, milliseconds=60_000, **arguments):
        self.call = hlow.jit(function, **arguments).lower(on_hlow(range(4))).compile()
        self._is_open = is_open = immortal(ctypes.c_int64(0))
        native = native_of(self.call)
        settings = ProgramSettings(native.settings)

        def run(k, context, inputs, outputs, scratch):
            with k.loop(0, milliseconds), k.when(k.load(ctypes.addressof(is_open), atomic=True).eq(0)):
                k.call("usleep", 1000)
            return k.call(k.word(settings.run), context, inputs, outputs, scratch, returns=S32)

        settings.run = address_of(run)
        native.fill(is_long=True, own_run=settings.run)

    def open(self):
        self._is_open.value = 1
