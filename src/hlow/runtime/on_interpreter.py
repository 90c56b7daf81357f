"""The `interpreter` device: the NumPy reference."""

from __future__ import annotations

from typing import Any

import numpy as np

from hlow.host import flatten, unflatten
from hlow.host.trees import Array
from hlow.interpreter import prepare
from hlow.ir import TupleShape
from hlow.runtime.backend import Backend, Build, Compiled


class Interpreter(Backend):
    needs_normal_form = False

    def devices(self) -> list[str]:
        return ["interpreter"]

    def compile(self, build: Build) -> Compiled:
        function, parameters = prepare(build.entry, build.host), TupleShape(build.entry.parameter_shapes)

        def run(*arguments: Array) -> tuple[Any, ...]:
            results = function(*unflatten(parameters, arguments))
            return tuple(np.array(x, order="C") for x in flatten(results))  # they may be views of anything

        return Compiled(run)


BACKEND = Interpreter()
