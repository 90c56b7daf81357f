import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

import hlow


def dump(folder, size):
    hlow.compile(f"x = f32[{size}] parameter(0)\ny = abs(x)", "cpu", dump=folder)


def programs_in(folder):
    """The sizes that each compile's files mention."""
    sizes = defaultdict(set)
    for path in folder.glob("*.hlo"):
        sizes[path.name.partition("-")[0]].add(hlow.load(path).entry.parameters[0].dims[0])
    return dict(sizes)


def test_each_compile_has_files_of_its_own(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda size: dump(tmp_path, size), range(2, 10)))
    assert sorted(map(sorted, programs_in(tmp_path).values())) == [[size] for size in range(2, 10)]
    assert len(list(tmp_path.glob("*-fuse.hlo"))) == 8


def test_a_number_that_another_process_takes_meanwhile_is_passed_over(tmp_path, monkeypatch):
    dump(tmp_path, 2)
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", lambda folder: [])
        dump(tmp_path, 3)
    assert programs_in(tmp_path) == {"0001": {2}, "0002": {3}}


def test_a_file_of_the_user_s_stays(tmp_path):
    (mine := tmp_path / "0001-4-simplify.hlo").write_text("mine")
    dump(tmp_path, 2)
    assert mine.read_text() == "mine" and (tmp_path / "0002-4-simplify.hlo").exists()
    with pytest.raises(hlow.ArgumentError, match="cannot dump to"):
        dump(mine, 2)
