"""Programs in files: text in any of Unicode's encodings, MLIR bytecode, and JAX's serialised exports."""

from __future__ import annotations

import codecs
import os
from pathlib import Path

from hlow.errors import ArgumentError, ParseError, UnsupportedError
from hlow.frontends.text import parse
from hlow.ir import Module

_BYTECODE = b"ML\xefR"
_INSTALL = 'run `pip install ".[jax]"` in hlow\'s folder'
_MARKS = {  # the longer marks first, since they start like the shorter
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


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
    if (text := decoded(data)) is not None:
        return parse(text, path, seed=seed)
    if _BYTECODE not in data:
        raise ParseError(f"{path} is not text, MLIR bytecode or a JAX export; for an HLO proto, dump the text instead")
    try:
        text, platform = (_bytecode_text(data), 0) if data.startswith(_BYTECODE) else _export_text(data)
    except ImportError as error:
        raise UnsupportedError(f"{path} holds MLIR bytecode, which needs JAX: {_INSTALL} ({error})") from None
    except Exception as error:  # jaxlib's readers raise whatever they meet
        raise ParseError(f"{path} holds MLIR bytecode that this JAX cannot read: {error}") from None
    return parse(text, path, seed=seed, platform=platform)


def decoded(data: bytes) -> str | None:
    """The text in a file, or None if it is binary."""
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    head = data[:64]
    if encoding is None and len(head) > 1:
        # With no mark, UTF-16 shows by the zero that goes with each ASCII character.
        for name, zeros, letters in ("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2]):
            if 2 * zeros.count(0) > len(zeros) and 0 not in letters:
                encoding = name
    if encoding is not None:
        return data.decode(encoding, errors="replace")
    if data.startswith(_BYTECODE) or b"\0" in data[:4096].rstrip(b"\0"):
        return None
    return data.decode(errors="surrogateescape")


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
