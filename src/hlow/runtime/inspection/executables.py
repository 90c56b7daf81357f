"""Inspecting an `Executable`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hlow.errors import UnsupportedError
from hlow.host.trees import Array
from hlow.ir import DType, Module, Shape
from hlow.native import host_target
from hlow.runtime.cache.outlines import whole
from hlow.runtime.inspection import explanation, profiling
from hlow.target import Target
from hlow.target.gpus import SM_80

if TYPE_CHECKING:
    from hlow.runtime.executable import _Variants


def explain(program: _Variants, positional: Sequence[Any], named: Mapping[str, Any]) -> explanation.Explanation:
    if program.device == "interpreter":
        raise UnsupportedError("the interpreter compiles nothing, so there is nothing to explain; use the device cpu")
    module = _module(program, _arguments(program, positional, named) if positional or named else None)
    return explanation.explain(module, _target(program), program.options, program.donated)


def _target(program: _Variants) -> Target:
    if program.device == "cpu":
        return host_target(program.options.cpu)
    if program.device == "cuda-sim":
        return SM_80  # whose kernels it runs
    from hlow.runtime.on_gpu import BACKEND

    return BACKEND.driver_of(program.device).target


def profile(program: _Variants, positional: Sequence[Any], named: Mapping[str, Any]) -> profiling.Profile:
    if program.device != "cpu":
        raise UnsupportedError(f"a program can be profiled only on the device cpu, not on {program.device}")
    arguments = _arguments(program, positional, named)
    return profiling.profile(_module(program, arguments), arguments, program.options, program.donated, program.host)


def _arguments(program: _Variants, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Array]:
    return [program.signature.conform(i, x) for i, x in enumerate(program.signature.bind(positional, named))]


def _module(program: _Variants, arguments: Sequence[Array] | None) -> Module:
    if program.replicas:
        raise UnsupportedError("a program that runs as replicas cannot be explained or profiled")
    module = whole(program.module)
    if module.specialize and arguments is not None:
        return module.specialize([Shape(DType.of(x.dtype), x.shape) for x in arguments])
    return module
