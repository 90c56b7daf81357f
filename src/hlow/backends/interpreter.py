"""The `interpreter` device: the NumPy reference."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from hlow.backends.backend import Backend, Compiled
from hlow.backends.compilation import Compilation
from hlow.errors import UnsupportedError
from hlow.interpreter import prepare
from hlow.ir import TupleShape
from hlow.ir.trees import Array, flatten, unflatten


class Interpreter(Backend):
    def devices(self) -> list[str]:
        return ["interpreter"]

    def generate(self, compilation: Compilation) -> NoReturn:
        raise UnsupportedError("the interpreter compiles nothing, so there is nothing to explain; use the device cpu")

    def compile(self, compilation: Compilation) -> Compiled:
        # As the oracle, it runs the module as it was written, unless some pass has more to do than to normalise.
        entry = compilation.normal_form if len(compilation.first_passes) > 1 else compilation.module.entry
        function, parameters = prepare(entry, compilation.host), TupleShape(entry.parameter_shapes)

        def run(*arguments: Array) -> tuple[Any, ...]:
            results = function(*unflatten(parameters, arguments))
            return tuple(np.array(x, order="C") for x in flatten(results))  # they may be views of anything

        return Compiled(run)


BACKEND = Interpreter()
