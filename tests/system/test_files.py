import os
import stat

import pytest

from hlow import ArgumentError
from hlow.system.files import replacing


def write(path, text):
    with replacing([path]) as (draft,):
        draft.write_text(text)


def test_a_file_keeps_its_links_and_its_mode(tmp_path):
    real, link = tmp_path / "elsewhere" / "real", tmp_path / "link"
    real.parent.mkdir()
    link.symlink_to(real)
    write(link, "first")
    real.chmod(0o640)
    write(link, "second")
    assert link.is_symlink() and real.read_text() == "second" and stat.S_IMODE(real.stat().st_mode) == 0o640
    assert list(real.parent.iterdir()) == [real]


def test_a_pipe_is_written_into(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write(pipe, "text")
    assert pipe.is_fifo() and os.read(reader, 100) == b"text"
    os.close(reader)


def test_a_failure_leaves_the_old_file_and_no_draft(tmp_path):
    write(path := tmp_path / "file", "old")
    with pytest.raises(ArgumentError, match=r"cannot write .*file: no room"), replacing([path]) as (draft,):
        draft.write_text("half")
        raise OSError("no room")
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
