import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hlow
from hlow.backends.cpu import pipeline
from hlow.runtime.cache import keys
from hlow.system import fingerprint, store

X = np.arange(4, dtype=np.float32)
KEY = "0" * 64
SCALE = """HloModule scale
ENTRY main {
  x = f32[4] parameter(0), metadata={op_name="x"}
  c = f32[4] constant({1, 2, 3, 4})
  ROOT y = f32[4] multiply(x, c)
}"""
CALL = """HloModule call
ENTRY main {
  x = f32[4] parameter(0)
  ROOT y = f32[4] custom-call(x), custom_call_target="cached_call"
}"""


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Turns the cache on, and lists the compiles that it does not save."""
    monkeypatch.setenv("HLOW_CACHE", "on")
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprint, "compiler_digest", lambda: "this code")  # even if a file is edited meanwhile
    seen, original = [], pipeline.generate
    monkeypatch.setattr(pipeline, "generate", lambda *args: seen.append(args) or original(*args))
    return seen


@pytest.mark.parametrize("as_path", [False, True])
def test_a_known_text_is_neither_parsed_nor_compiled(compiles, monkeypatch, tmp_path, as_path):
    (tmp_path / "scale.hlo").write_text(SCALE)
    program = tmp_path / "scale.hlo" if as_path else SCALE
    first = hlow.compile(program, "cpu")
    monkeypatch.setattr("hlow.frontends.text.find_program", None)
    second = hlow.compile(program, "cpu")
    assert len(compiles) == 1 and repr(second) == repr(first)
    assert second(x=X)[0].tolist() == [0, 2, 6, 12]


def test_a_changed_file_is_compiled_again(compiles, tmp_path):
    for op, wanted in ("multiply", [0, 2, 6, 12]), ("subtract", [-1] * 4):
        (tmp_path / "p.hlo").write_text(SCALE.replace("multiply", op))
        assert hlow.compile(tmp_path / "p.hlo", "cpu")(X)[0].tolist() == wanted


def test_modules_that_differ_only_in_names_share_an_entry(compiles):
    for text in SCALE, SCALE.replace("ROOT y", "ROOT z"):
        assert hlow.compile(hlow.parse(text), "cpu")(X)[0].tolist() == [0, 2, 6, 12]
    assert len(compiles) == 1


def test_one_element_of_a_large_constant_tells_modules_apart(compiles):
    table = np.arange(50_000, dtype=np.float32)
    for middle in 1, 2, 1:
        table[25_000] = middle
        text = """func.func @main(%x: tensor<50000xf32>) -> tensor<50000xf32> {
          %c = stablehlo.constant dense_resource<table> : tensor<50000xf32>
          %y = stablehlo.add %x, %c : tensor<50000xf32>
          return %y : tensor<50000xf32>
        }"""
        run = hlow.compile(hlow.parse(text, resources={"table": table.tobytes()}), "cpu")
        np.testing.assert_array_equal(run(np.ones_like(table))[0], table + 1)
    assert len(compiles) == 2


def test_the_digest_sees_attributes_operands_and_callees():
    text = """HloModule m
    f { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
    ENTRY main {
      x = f32[3,3] parameter(0)  y = f32[3,3] parameter(1)  z = f32[] constant(0)  d = f32[3,3] subtract(x, y)
      ROOT r = f32[3] reduce(d, z), dimensions={0}, to_apply=f
    }"""
    changes = ("", ""), ("{0}", "{1}"), ("(x, y)", "(y, x)"), ("add", "maximum"), ("(0)  d", "(-0)  d"), ("f32", "f64")
    assert len({keys.program_digest(hlow.parse(text.replace(*each)).entry) for each in changes}) == len(changes)


def test_options_and_donation_are_in_the_key(compiles):
    for _ in range(2):
        tiny = np.full(4, 1e-40, np.float32)
        assert hlow.compile(SCALE, "cpu")(tiny)[0].all() and tiny[1] == tiny[0]
        assert not hlow.compile(SCALE, "cpu", flush_subnormals=True)(tiny)[0].any()
        assert np.shares_memory(hlow.compile(SCALE, "cpu", donate="x")(tiny)[0], tiny)
    assert len(compiles) == 3


def test_the_cache_can_be_off_and_a_dump_goes_round_it(compiles, tmp_path):
    hlow.compile(SCALE, "cpu", cache=False)
    hlow.compile(SCALE, "cpu", dump=tmp_path / "dump")
    assert len(compiles) == 2 and not store.files()


def test_a_hit_calls_the_target_that_is_registered_now(compiles):
    for factor in 2, 3:
        hlow.register_custom_call("cached_call", lambda x, factor=factor: x * factor)
        assert hlow.compile(CALL, "cpu")(X)[0].tolist() == (X * factor).tolist()
    hlow.register_custom_call("cached_call", None)
    with pytest.raises(hlow.UnsupportedError, match=r"<text>:4:.*has no target"):
        hlow.compile(CALL, "cpu")
    assert len(compiles) == 1


def test_jax_functions_are_cached(compiles, monkeypatch):
    monkeypatch.setenv("HLOW_GENERIC_KERNELS", "off")
    for factor in 2, 3, 2:
        assert np.asarray(hlow.jit(lambda x, k=factor: x * k, device="cpu")(X)).tolist() == (X * factor).tolist()
    assert len(compiles) == 2


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-9] + bytes([x[-9] ^ 1]) + x[-8:]])
def test_a_damaged_entry_is_replaced(compiles, damage):
    hlow.compile(SCALE, "cpu")
    for path in store.files():
        path.write_bytes(damage(path.read_bytes()))
    for _ in range(2):
        assert hlow.compile(SCALE, "cpu")(X)[0].tolist() == [0, 2, 6, 12]
    assert len(compiles) == 2


def test_entries_are_private_and_bound_to_their_names(compiles):
    store.write(KEY, store.CacheEntry({"a": 1}, [b"bc", b""]))
    (path,) = store.files()
    assert store.read(KEY) == ({"a": 1}, [b"bc", b""])
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    shutil.copy(path, path.with_stem("1" * 64))
    path.chmod(0o666)
    assert store.read(KEY) is None and store.read("1" * 64) is None


def test_a_full_disk_costs_a_warning(compiles, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", fail)
    with pytest.warns(RuntimeWarning, match="No space left"):
        assert hlow.compile(SCALE, "cpu")(X)[0].tolist() == [0, 2, 6, 12]
    assert not store.files()


def test_the_least_recently_used_entries_go_and_other_files_stay(compiles, monkeypatch):
    monkeypatch.setenv("HLOW_CACHE_MB", "1")
    store.write(KEY, store.CacheEntry(0, []))
    (store.folder() / "notes.hlow").write_text("mine")
    for i in range(1, 30):
        os.utime(store.folder() / f"{KEY}.hlow", (0, 0))
        assert store.read(KEY)
        store.write(f"{i:064x}", store.CacheEntry(i, [bytes(100_000)]))
        os.utime(store.folder() / f"{i:064x}.hlow", (i, i))
        assert sum(status.st_size for status in store.files().values()) <= 1 << 20
    assert store.read(f"{29:064x}") and not store.read(f"{1:064x}")
    assert store.clear() > 1 and [path.name for path in store.folder().iterdir()] == ["notes.hlow"]


def test_a_writer_killed_midway_leaves_the_old_entry(compiles):
    store.write(KEY, store.CacheEntry("old", []))
    script = f"""
import resource, signal
from hlow.system import store
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
store.write({KEY!r}, store.CacheEntry("new", [bytes(1_000_000)]))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGXFSZ
    assert 500_000 in [status.st_size for status in store.files().values()]
    assert store.read(KEY).header == "old"
    store.write(KEY, store.CacheEntry("newer", []))
    assert store.read(KEY).header == "newer"


def test_a_write_that_runs_out_of_room_midway_leaves_nothing(compiles):
    script = f"""
import resource
from hlow.system import store
resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
store.write({KEY!r}, store.CacheEntry("new", [bytes(1_000_000)]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "cannot write to its cache" in done.stderr and not store.files()


def test_what_a_killed_writer_left_goes_in_time(compiles, monkeypatch):
    store.write(KEY, store.CacheEntry(0, []))
    old, recent = (store.folder() / f"{KEY}.hlow.{i}" for i in range(2))
    old.touch(), recent.touch(), os.utime(old, (0, 0))
    monkeypatch.setenv("HLOW_CACHE_MB", "1")
    store.write(KEY, store.CacheEntry(0, [bytes(100_000)]))
    assert recent.exists() and not old.exists()


def test_processes_that_write_read_evict_and_clear_at_once_see_only_whole_entries(compiles, monkeypatch):
    monkeypatch.setenv("HLOW_CACHE_MB", "1")
    script = """
import random, sys
from hlow.system import store
chance, hits = random.Random(sys.argv[1]), 0
print(flush=True), input()
for step in range(300):
    key, byte = f"{chance.randrange(20):064x}", chance.randrange(256)
    if found := store.read(key):
        hits += 1
        assert found.header[0] == key and found.parts == [bytes(found.header[1:]) * 100_000]
    store.write(key, store.CacheEntry([key, byte], [bytes([byte]) * 100_000]))
    if step == 150:
        store.clear()
assert hits
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    writers = [subprocess.Popen([sys.executable, "-W", "error", "-c", script, str(i)], **pipes) for i in range(3)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    assert [writer.communicate()[1] for writer in writers] == [""] * 3
    assert sum(status.st_size for status in store.files().values()) <= 1 << 20


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_what_is_no_file_is_a_miss(compiles, make):
    store.folder().mkdir()
    make(store.folder() / f"{KEY}.hlow", 0o600)
    assert store.read(KEY) is None


def test_a_link_is_a_miss(compiles, tmp_path):
    store.write(KEY, store.CacheEntry({}, []))
    (path,) = store.files()
    path.symlink_to(path.rename(tmp_path / "elsewhere"))
    assert store.read(KEY) is None


def test_a_folder_that_cannot_be_made_costs_one_warning(compiles):
    store.folder().write_text("a file")
    with pytest.warns(RuntimeWarning, match="cannot write to its cache") as heard:
        assert [hlow.compile(SCALE, "cpu")(X)[0].tolist() for _ in range(2)] == [[0, 2, 6, 12]] * 2
    assert len(heard) == 1


def test_the_folder_may_start_with_a_tilde(compiles, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HLOW_CACHE_DIR", "~/kept")
    store.write(KEY, store.CacheEntry({}, []))
    assert list(store.files()) == [tmp_path / "home" / "kept" / f"{KEY}.hlow"] and store.read(KEY)


def test_another_process_hits_until_hlow_changes(tmp_path):
    shutil.copytree(Path(hlow.__file__).parent, tmp_path / "hlow")
    environment = os.environ | {"HLOW_CACHE": "on", "HLOW_CACHE_DIR": str(tmp_path / "cache")}
    script = f"""
import sys, numpy, hlow
print(hlow.compile({SCALE!r}, "cpu")(numpy.ones(4, "f"))[0], "hlow.backends.compilation" in sys.modules)
"""

    def run():
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)

    assert [run(), run()] == ["[1. 2. 3. 4.] True\n", "[1. 2. 3. 4.] False\n"]
    with (tmp_path / "hlow/llvm/values.py").open("a") as file:
        file.write("# changed\n")
    assert run() == "[1. 2. 3. 4.] True\n"


def test_nothing_is_cached_by_code_that_changed_after_it_was_imported(monkeypatch):
    monkeypatch.setattr("hlow.system.installation.IMPORTED_AT", 0)
    assert fingerprint.compiler_digest.__wrapped__() is None
