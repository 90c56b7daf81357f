"""Files that are written for the user."""

from __future__ import annotations

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from hlow.errors import ArgumentError


@contextmanager
def replacing(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Gives a draft to write for each file. None is replaced until all are written, and each is replaced whole.

    A file keeps its mode and the symbolic links to it. A pipe or a device is written into, and stays.
    """
    drafts: list[Path] = []
    try:
        if folder := next((path for path in paths if path.is_dir()), None):
            raise ArgumentError(f"cannot write {folder}: it is a folder")
        drafts = [_draft_for(path) for path in paths]
        yield drafts
        for draft, path in zip(drafts, paths):
            _put_in_place(draft, path)
    except OSError as error:
        raise ArgumentError(f"cannot write {', '.join(map(str, paths))}: {error.strerror or error}") from None
    finally:
        for draft in drafts:
            with suppress(OSError):
                draft.unlink()


def _draft_for(path: Path) -> Path:
    folder = tempfile.gettempdir() if _is_stream(path) else os.path.dirname(os.path.realpath(path))
    return Path(folder, f".hlow-{secrets.token_hex(8)}{path.suffix}")


def _put_in_place(draft: Path, path: Path) -> None:
    if _is_stream(path):
        with draft.open("rb") as source, path.open("wb") as stream:
            shutil.copyfileobj(source, stream)
        return
    if path.exists():
        shutil.copymode(path, draft)
    draft.replace(os.path.realpath(path))


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file()
