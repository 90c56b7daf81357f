"""Files that are written for the user, without losing any of theirs."""

from __future__ import annotations

import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from hlow.errors import ArgumentError

InputFile = str | os.PathLike[str] | int  # a path, or the descriptor of an open file
STANDARD_OUTPUT = 1


class Outputs:
    """The files that a command will write. Make this before any work: it refuses to replace what would be lost.

    `named` are paths that the user gave. `derived` are those that hlow made up, each with a test of whether a file's
    bytes are hlow's own, since only such a file may be replaced there. No output may be an input or another output.
    """

    def __init__(
        self,
        named: Iterable[Path] = (),
        derived: Mapping[Path, Callable[[bytes], bool]] = {},
        inputs: Iterable[InputFile] = (),
    ) -> None:
        self.paths = [*named, *derived]
        self._derived, self._inputs = derived, list(inputs)
        self._check()

    def replacing(self, paths: Sequence[Path] | None = None) -> AbstractContextManager[list[Path]]:
        """Drafts for all the files, or for some. The folder may have changed meanwhile, so they are checked again."""
        self._check()
        return replacing(self.paths if paths is None else paths)

    def _check(self) -> None:
        roles = {_identity(each): _role(each) for each in self._inputs}
        for path in self.paths:
            try:
                self._check_one(path, roles)
            except OSError as error:
                raise ArgumentError(f"cannot write {path}: {error.strerror}") from None

    def _check_one(self, path: Path, roles: dict[object, str]) -> None:
        real, is_own = Path(os.path.realpath(path)), self._derived.get(path)
        if real.is_dir():
            raise ArgumentError(f"cannot write {path}: it is a folder")
        if (identity := _identity(path)) is not None:
            if identity in roles:
                raise ArgumentError(f"cannot write {path}: it is the same file as {roles[identity]}")
            roles[identity] = f"the output {path}"
        if is_own is None:
            if not _is_stream(path) and not real.parent.is_dir():
                raise ArgumentError(f"cannot write {path}: there is no folder {path.parent}")
        elif _is_stream(path) or (real.exists() and not (real.is_file() and is_own(real.read_bytes()))):
            remedy = "move it away, or choose another name or folder"
            raise ArgumentError(f"cannot write {path}: hlow did not write the file there, or it has changed; {remedy}")


def _role(file: InputFile) -> str:
    if isinstance(file, int):
        return "standard output" if file == STANDARD_OUTPUT else "standard input"
    return f"the input {file}"


def _identity(file: InputFile) -> object:
    """The same for every name of one file, whether or not it exists; None for a pipe or a device."""
    place = file if isinstance(file, int) else os.path.realpath(file)
    try:
        status = os.stat(place)
    except OSError:
        return place
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


@contextmanager
def replacing(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Gives a draft to write for each file. None is replaced until all are written, and each is replaced whole.

    A file keeps its mode and the symbolic links to it. A pipe or a device is written into, and stays.
    """
    drafts: list[Path] = []
    try:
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
