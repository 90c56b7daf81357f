"""Programs in files: text in any of Unicode's encodings, MLIR bytecode, and JAX's serialised exports."""

from __future__ import annotations

import json
import os
from pathlib import Path

from hlow.errors import ArgumentError, ParseError, UnsupportedError
from hlow.frontends.text import parse
from hlow.ir import Module

_BYTECODE = b"ML\xefR"
_INSTALL = 'run `pip install ".[jax]"` in hlow\'s folder'


def load(path: str | os.PathLike[str], *, seed: int | None = None) -> Module:
    """The module in a file, whatever its extension. Given a `seed`, constants that were elided get random values."""
    return parse_bytes(read_bytes(path), os.fspath(path), seed=seed)


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except (OSError, ValueError, TypeError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ArgumentError(f"cannot read {str(path)[:200]}: {reason}") from None


def parse_bytes(data: bytes, path: str, *, seed: int | None = None) -> Module:
    if not holds_bytecode(data):
        return parse(text_in(data, path), path, seed=seed)
    try:
        text, platform = (_bytecode_text(data), 0) if data.startswith(_BYTECODE) else _export_text(data)
    except ImportError as error:
        raise UnsupportedError(f"{path} holds MLIR bytecode, which needs JAX: {_INSTALL} ({error})") from None
    except Exception as error:  # jaxlib's readers raise whatever they meet
        raise ParseError(f"{path} holds MLIR bytecode that this JAX cannot read: {error}") from None
    return parse(text, path, seed=seed, platform=platform)


def holds_bytecode(data: bytes) -> bool:
    """Alone, or inside a JAX export. Its magic number is not valid UTF-8."""
    return _BYTECODE in data


def text_in(data: bytes, path: str) -> str:
    """A byte that is not UTF-8 stays that byte, as in XLA's and MLIR's strings."""
    try:
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError as error:
        raise ParseError(f"{path} is not valid {error.encoding} at byte {error.start}: {error.reason}") from None
    if "\0" in text[:4096].rstrip("\0"):
        remedy = "save text as UTF-8, and for an HLO proto, dump the text instead"
        raise ParseError(f"{path} is not text, MLIR bytecode or a JAX export; {remedy}")
    return text


def _bytecode_text(data: bytes) -> str:
    from jax.extend.mlir import deserialize_portable_artifact
    from jax.interpreters import mlir

    with mlir.make_ir_context() as context:
        module = deserialize_portable_artifact(data, context)
        return module if isinstance(module, str) else str(module.operation.get_asm(enable_debug_info=True))


def _export_text(data: bytes) -> tuple[str, int]:
    """The program, and the index of the platform to run it as."""
    from jax import export

    exported = export.deserialize(bytearray(data))
    return exported.mlir_module(), exported.platforms.index("cpu") if "cpu" in exported.platforms else 0
