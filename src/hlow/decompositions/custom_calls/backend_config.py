"""A library call's `backend_config`. A setting that is neither read nor declared harmless is refused."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from hlow.errors import ShapeError, UnsupportedError
from hlow.ir import Dims
from hlow.ir.attributes import REQUIRED, Config

T = TypeVar("T")

# What XLA's back ends may attach to any instruction, to say where and when it runs.
_SCHEDULING = """
    operation_queue_id wait_on_operation_queues force_earliest_schedule reification_cost device_type
    outer_dimension_partitions compute_type flag_configs scoped_memory_configs used_scoped_memory_configs
"""
_ZEROS: tuple[Any, ...] = (None, 0, "0", "", [])


class BackendConfig:
    """Named values: a protocol buffer's JSON, or the attributes of XLA's foreign function interface.

    Protobuf spells a name in snake_case or camelCase, an enum by name or number, and a number perhaps as a string.
    There a field that is zero is the same as one that is missing.
    """

    def __init__(self, fields: Any, *, is_protobuf: bool = True, text: str = "") -> None:
        if not isinstance(fields, dict):
            raise ShapeError("backend_config must be a JSON object")
        self._fields, self._is_protobuf, self._text = fields, is_protobuf, text
        self._spellings = {_snake_case(name) if is_protobuf else name: name for name in fields}
        if len(self._spellings) < len(fields):
            twice = next(name for name in fields if name not in self._spellings.values())
            raise ShapeError(f"{twice} in backend_config is given twice")
        self._understood: set[str] = set()
        self._sections: list[BackendConfig] = []

    @staticmethod
    def of(config: str | Config) -> BackendConfig:
        if isinstance(config, Config):
            return BackendConfig(config.as_dict(), is_protobuf=False)
        if not config.lstrip().startswith(("{", "[")):
            return BackendConfig({}, text=config.strip())
        try:
            settings = BackendConfig(json.loads(config))
        except (ValueError, RecursionError):
            raise ShapeError("backend_config is not JSON") from None
        settings.ignore(*_SCHEDULING.split())
        return settings

    def ignore(self, *names: str) -> None:
        """Declare that these cannot change what the result must be."""
        self._understood.update(names)

    def refuse_the_rest(self) -> None:
        if self._text:
            raise UnsupportedError(f"the backend_config {self._text!r} is not understood")
        for name, written in self._spellings.items():
            value = self._fields[written]
            if name not in self._understood and not (self._is_protobuf and _is_zero(value)):
                raise UnsupportedError(f"the setting {written} = {value!r} in backend_config is not supported")
        for section in self._sections:
            section.refuse_the_rest()

    def text(self) -> str:
        """The whole config, if it has a format of the target's own."""
        text, self._text = self._text, ""
        return text

    def section(self, name: str) -> BackendConfig:
        self._sections.append(section := self._read(name, BackendConfig, BackendConfig({})))
        return section

    def unwrapped(self, name: str) -> BackendConfig:
        """The section that holds one library's settings. Older dumps have them at the top."""
        return self.section(name) if name in self._spellings else self

    def flag(self, name: str, default: bool = REQUIRED) -> bool:
        return self._read(name, lambda value: _FLAGS[value], default)

    def integer(self, name: str, default: int = REQUIRED) -> int:
        return self._read(name, _integer, default)

    def number(self, name: str, default: float = 0) -> float:
        return self._read(name, float, float(default))

    def axes(self, name: str) -> Dims:
        return self._read(name, lambda values: _each(values, _integer), ())

    def enum(self, name: str, members: Sequence[str]) -> str:
        """The name of a member. They are listed in the order of their numbers, from 0."""
        return self._read(name, lambda value: _member(value, members), members[0])

    def enums(self, name: str, members: Sequence[str]) -> tuple[str, ...]:
        return self._read(name, lambda values: _each(values, lambda value: _member(value, members)), ())

    def letter(self, name: str, choices: str, default: str = "") -> str:
        """One of LAPACK's option letters, which is given by its code."""
        code = self.integer(name, ord(default) if default else REQUIRED)
        if code not in map(ord, choices):
            raise ShapeError(f"the attribute {name} must be the code of one of {', '.join(choices)}, not {code}")
        return chr(code)

    def _read(self, name: str, read: Callable[[Any], T], default: T) -> T:
        self._understood.add(name)
        written = self._spellings.get(name, name)
        if (value := self._fields.get(written)) is None:
            if default is REQUIRED:
                raise ShapeError(f"the attribute {name} must be given")
            return default
        try:
            return read(value)
        except (TypeError, ValueError, OverflowError, LookupError):
            raise ShapeError(f"{written} in backend_config cannot be {value!r}") from None


_FLAGS: Mapping[Any, bool] = {False: False, True: True, "false": False, "true": True}


def _snake_case(name: str) -> str:
    return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name)


def _is_zero(value: Any) -> bool:
    return all(each in _ZEROS for each in value.values()) if isinstance(value, dict) else value in _ZEROS


def _integer(value: Any) -> int:
    if isinstance(value, float) and not value.is_integer():
        raise ValueError(value)
    return int(value)


def _member(value: Any, members: Sequence[str]) -> str:
    return str(value) if value in members else dict(enumerate(members))[_integer(value)]


def _each(values: Any, read: Callable[[Any], T]) -> tuple[T, ...]:
    if not isinstance(values, list):
        raise TypeError(values)
    return tuple(map(read, values))
