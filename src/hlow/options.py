"""What a user may choose when compiling."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass, field, fields
from typing import Any

from hlow.errors import ArgumentError

_SWITCHES = {"1": True, "on": True, "true": True, "yes": True, "0": False, "off": False, "false": False, "no": False}
DOT_STRATEGIES = ("auto", "naive", "small", "packed", "blas")


def _choice(*choices: str) -> Any:
    return field(default=choices[0], metadata={"choices": choices})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field can also be set by the environment variable `HLOW_<NAME>`."""

    threads: int = 0  # 0: as many as this process may use
    cache: bool = True
    deterministic: bool = False
    matmul_precision: str = _choice("default", "highest")
    flush_subnormals: bool = False
    autotune: bool = False  # on a GPU, time the libraries' algorithms while compiling
    excess_precision: bool = False  # on a GPU, let a library's epilogue skip the roundings of narrow floats
    trap_nans: bool = False  # stop at the first NaN that is made from operands with none
    generic_kernels: bool = True  # under JAX, start a small program on kernels that take their sizes as data
    dump: str = ""  # a folder for the module after each pass
    cpu: str = ""  # an LLVM processor name to compile for, in place of the host's
    dot_strategy: str = _choice(*DOT_STRATEGIES)
    dot_tile_rows: int = 0  # of a GEMM's register tile; 0: chosen from the target
    dot_tile_vectors: int = 0
    dot_tile_depth: int = 0  # how much of the contracted axis is packed at a time

    def __post_init__(self) -> None:
        for option in fields(self):
            value, kind = getattr(self, option.name), type(option.default)
            choices = option.metadata.get("choices")
            if type(value) is not kind or (isinstance(value, int) and value < 0) or (choices and value not in choices):
                wanted = " or ".join(choices) if choices else _WANTED[kind]
                raise ArgumentError(f"option {option.name} must be {wanted}, not {value!r}")

    @classmethod
    def resolve(cls, **given: Any) -> Options:
        """Options from keywords, else from the environment, else the defaults."""
        texts = tuple(map(os.environ.get, _VARIABLES))
        return _resolved(given, texts) if given else _from_environment(texts)

    @functools.cached_property
    def key(self) -> str:
        return repr(self)


_KINDS = {option.name: type(option.default) for option in fields(Options)}
_VARIABLES = [f"HLOW_{name.upper()}" for name in _KINDS]


def _resolved(given: dict[str, Any], texts: tuple[str | None, ...]) -> Options:
    if unknown := sorted(given.keys() - _KINDS.keys()):
        raise ArgumentError(f"there is no option {unknown[0]}; the options are {', '.join(_KINDS)}")
    chosen = {name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in given.items() if v is not None}
    for (name, kind), variable, text in zip(_KINDS.items(), _VARIABLES, texts):
        if name not in chosen and text:
            chosen[name] = _read(variable, text, kind)
    return Options(**chosen)


@functools.lru_cache(1)
def _from_environment(texts: tuple[str | None, ...]) -> Options:
    return _resolved({}, texts)


def cache_in_environment() -> bool:
    """The option `cache`, for what is compiled on behalf of no one program."""
    is_on: bool = _read("HLOW_CACHE", os.environ.get("HLOW_CACHE") or "on", bool)
    return is_on


_WANTED: dict[type, str] = {int: "a whole number, 0 or more", bool: "on or off (True or False)", str: "text"}


def _read(variable: str, text: str, kind: type) -> Any:
    try:
        return _SWITCHES[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        raise ArgumentError(f"{variable} must be {_WANTED[kind]}, not {text!r}") from None
