"""Matching the arrays in files to a program's parameters."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hlow.cli import arrays
from hlow.cli.output import show_notice
from hlow.errors import ArgumentError, UnsupportedError
from hlow.frontends.literals import random_array
from hlow.ir import DType, Module, Shape
from hlow.ir.shapes import UNKNOWN
from hlow.ir.trees import Array, in_numpy_type, shape_of
from hlow.runtime.signature import ProgramSignature

_NUMPY_DEFAULTS = (DType.F64, DType.S64, DType.C128)


class _Parameter(NamedTuple):
    name: str  # in messages
    shape: Shape
    answers_to: tuple[str, ...]  # the first is `Executable.inputs`' name for it

    def __str__(self) -> str:
        return f"{self.name} ({self.shape})"


class _Given(NamedTuple):
    array: Array
    source: str


def gather_inputs(module: Module, paths: Sequence[Path | str], seed: int | None) -> tuple[Module, list[Array]]:
    """The arguments, and the module for them: a program with symbolic sizes is specialised to theirs."""
    parameters, loaded = _parameters(module), [(path, arrays.load(path)) for path in map(Path, paths)]
    given = _by_name(parameters, [(path, each) for path, each in loaded if isinstance(each, dict)])
    free = [i for i in range(len(parameters)) if i not in given]
    positional = [_Given(each, str(path)) for path, each in loaded if not isinstance(each, dict)]
    if len(positional) > len(free):
        raise ArgumentError(
            f"{positional[len(free)].source} is one input too many; the program takes {_listed(parameters)}"
        )
    given.update(zip(free, positional))
    if (missing := [parameters[i] for i in free[len(positional) :]]) and seed is None:
        raise ArgumentError(f"no input for {_listed(missing)}; give files, or use --random SEED")
    arguments = [
        _fitted(parameter, given[i]) if i in given else _made_up(parameter, [seed or 0, i])
        for i, parameter in enumerate(parameters)
    ]
    return module.specialize(list(map(shape_of, arguments))) if module.specialize else module, arguments


def _parameters(module: Module) -> list[_Parameter]:
    nodes = [node for node in module.entry.parameters for _ in node.type.leaves()]
    signature, parameters = ProgramSignature(module), []
    for i, (node, shape, spec) in enumerate(zip(nodes, signature.shapes, signature.inputs)):
        written = node.origin.name if node.origin else ""
        names = (spec.name, written, re.sub(r"\.[0-9]+$", "", written), f"arg{i}", f"in{i}", f"arr_{i}")
        is_named_by_text = written and spec.name == f"arg{i}" and isinstance(node.type, Shape)
        parameters.append(_Parameter(written if is_named_by_text else spec.name, shape, names))
    return parameters


def _listed(parameters: Sequence[object]) -> str:
    more = f" and {len(parameters) - 8} more" if len(parameters) > 8 else ""
    return ", ".join(map(str, parameters[:8])) + more or "none"


def _as_path(name: str) -> tuple[str, ...]:
    """JAX's `params['dense']['w']` is a checkpoint's `params.dense.w` or `params/dense/w`."""
    return tuple(re.findall(r"[^][./'\"]+", name))


def _by_name(parameters: Sequence[_Parameter], files: Sequence[tuple[Path, dict[str, Array]]]) -> dict[int, _Given]:
    exact = {parameter.answers_to[0]: i for i, parameter in enumerate(parameters)}
    pairs = {(_as_path(name), i) for i, parameter in enumerate(parameters) for name in parameter.answers_to if name}
    counts = Counter(key for key, _ in pairs)
    loose = {key: i for key, i in pairs if counts[key] == 1}
    given: dict[int, _Given] = {}
    for path, named in files:
        matches = {name: exact.get(name, loose.get(_as_path(name))) for name in sorted(named)}
        unused = [name for name, i in matches.items() if i is None]
        if unused and len(unused) == len(named):
            raise ArgumentError(f"{path} holds {_listed(unused)}, but the program takes {_listed(parameters)}")
        if unused:
            show_notice(f"the program has no input for {_listed(unused)} in {path}")
        for name, i in matches.items():
            if i in given:
                raise ArgumentError(
                    f"{parameters[i].name} is given twice: by {given[i].source} and by {name} in {path}"
                )
            if i is not None:
                given[i] = _Given(named[name], f"{name} in {path}")
    return given


def _made_up(parameter: _Parameter, seed: list[int]) -> Array:
    if UNKNOWN in parameter.shape.dims:
        raise ArgumentError(f"{parameter} has a symbolic size, so it must come from a file")
    return random_array(parameter.shape, np.random.default_rng(seed))


def _fitted(parameter: _Parameter, given: _Given) -> Array:
    array, wanted = given.array, parameter.shape
    if array.dtype.type is np.void:
        array = _from_raw_bytes(parameter, given)
    try:
        found = shape_of(array)
    except UnsupportedError:
        raise ArgumentError(f"input {parameter.name} must be {wanted}, but {given.source} is {array.dtype}") from None
    mismatch = f"input {parameter.name} must be {wanted}, but {given.source} is {found}"
    if not wanted.has_room_for(found.dims):
        raise ArgumentError(mismatch)
    if found.dtype is wanted.dtype:
        return np.asarray(array, wanted.dtype.numpy)
    stand_in = shape_of(in_numpy_type(np.zeros((), wanted.dtype.numpy))).dtype
    drops_imaginary = found.dtype.is_complex and not wanted.dtype.is_complex
    if found.dtype not in (*_NUMPY_DEFAULTS, stand_in) or drops_imaginary:
        raise ArgumentError(mismatch)
    with np.errstate(all="ignore"):
        converted = array.astype(wanted.dtype.numpy)
        lost = _lost(array, in_numpy_type(converted), wanted.dtype)
    if lost.any():
        raise ArgumentError(f"{mismatch}, and holds {array[lost].flat[0]}, which {wanted.dtype} cannot")
    show_notice(f"converted {given.source} from {array.dtype.name} to {wanted.dtype} for input {parameter.name}")
    return converted


def _from_raw_bytes(parameter: _Parameter, given: _Given) -> Array:
    """np.save writes a type that NumPy cannot name, such as bf16, as bytes with a width and no type."""
    array, dtype = given.array, parameter.shape.dtype
    but = f"input {parameter.name} must be {parameter.shape}, but {given.source}"
    if array.dtype.names is not None:
        raise ArgumentError(f"{but} is a structured array, {array.dtype}; save one field of it")
    candidates = [each for each in DType if each.numpy.kind == "V" and each.itemsize == array.itemsize]
    if dtype not in candidates:
        likely = f", as np.save writes {candidates[0]}" if len(candidates) == 1 else ""
        raise ArgumentError(f"{but} holds raw bytes ({array.dtype.str[1:]}) with no type{likely}; {arrays.WIDEN}")
    if dtype.bits < 8 and (largest := int(array.view(np.uint8).max(initial=0))) >> dtype.bits:
        raise ArgumentError(f"{but} holds raw bytes with no type, and {largest:#x} is no {dtype}; {arrays.WIDEN}")
    if len(candidates) > 1:
        show_notice(f"{given.source} holds raw bytes and does not say of which type; they are taken as {dtype}")
    return array.view(dtype.numpy)


def _lost(old: Array, new: Array, dtype: DType) -> Array:
    """Where converting to `dtype` did more than round. Some small floats overflow to NaN, and some saturate."""
    if dtype.kind in "psu":
        return np.asarray(new != old)
    info = dtype.real.finfo
    saturated = (abs(old) > float(info.max)) & (abs(new - old) > float(info.max) * float(info.eps) / 2)
    return np.asarray((np.isnan(new) != np.isnan(old)) | (np.isinf(new) != np.isinf(old)) | saturated)
