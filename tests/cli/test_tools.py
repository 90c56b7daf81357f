import io
import json
import shutil
import sys
from pathlib import Path

import pytest

from hlow.cli import progress
from hlow.system import fingerprint, store

PROGRAM = """HloModule waves
ENTRY main {
  x = f32[300] parameter(0)
  ROOT y = f32[300] multiply(x, x)
}"""


@pytest.fixture
def command(command):
    Path("p.hlo").write_text(PROGRAM)
    return command


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("", "line 4"),
        ("--emit hlo", "fusion("),
        ("--emit plan", "#0 output0 = "),
        ("--emit llvm", "fmul"),
        ("--emit asm --target x86-64-v4", "zmm"),
        ("--emit asm --target neoverse-n1", ".4s"),
        ("--emit asm --target gfx942", "v_mul_f32"),
        ("--emit ptx", ".target sm_90"),
    ],
)
def test_explain_prints_any_stage_for_any_target(command, words, wanted):
    status, out, _ = command(f"explain p.hlo {words}")
    assert status == 0 and wanted in out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain p.hlo --emit c", "the stages are hlo"),
        ("explain p.hlo --target z80", "sm_90"),
        ("explain p.hlo --emit ptx --target haswell", "has no PTX"),
        ("explain p.hlo --emit hlo --json", "give one of them"),
        ("explain p.hlo --target sm_80 --html absent/p.html", "cannot write absent/p.html"),
        ("profile p.hlo --against numpy", "takes only xla"),
        ("export p.hlo --name a-b", "must be a C identifier"),
    ],
)
def test_mistakes_are_named(command, line, message):
    status, _, err = command(line)
    assert status == 1 and message in err


def test_profile_writes_every_form(command):
    data = json.loads(command("profile p.hlo --json --against xla --trace t.json --html p.html").out)
    assert [(step["runs"], step["flops"]) for step in data["steps"]] == [(1, 300)]
    assert min(data["seconds"], data["xla_seconds"], *data["limits"].values()) > 0
    assert [event["ph"] for event in json.loads(Path("t.json").read_text())["traceEvents"]] == ["X"]
    assert Path("p.html").read_text().startswith("<!doctype html>")
    assert "GFLOP/s" in command("profile p.hlo").out


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
def test_export_lists_its_files(command):
    assert command("export p.hlo --name wave -o out").out.split() == ["out/wave.h", "out/wave.o", "out/libwave.so"]
    assert '{"arg0", "f32", 1200, 1, {300}}' in Path("out/wave.h").read_text()


def test_the_cache_is_shown_and_cleared(command, monkeypatch, tmp_path):
    monkeypatch.setenv("HLOW_CACHE", "on")
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprint, "compiler_digest", lambda: "this code")
    assert "entries: 0" in command("cache info").out
    command("run p.hlo --random 0 --device cpu")
    count = len(list((tmp_path / "cache").iterdir()))  # the program, and any kernels that are new to this process
    assert count and command("cache info").out.startswith(f"folder: {tmp_path / 'cache'}\nentries: {count}\n")
    assert command("cache clear").out == f"entries removed: {count}\n" and not list((tmp_path / "cache").iterdir())


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_shown_only_on_a_terminal_and_then_wiped(command, monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    command("run p.hlo --random 0 --device cpu")
    assert ("\rcompiling: machine code" in stream.getvalue()) == stream.getvalue().endswith(" \r") == is_terminal


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("o = token[] outfeed(f32[] parameter(0), token[] after-all())", "side effects cannot be raced"),
        ("y = reverse(f32[<=8] parameter(0)), dimensions={0}", "XLA cannot run this program"),
    ],
)
def test_a_race_that_cannot_be_run_says_why(command, program, message):
    Path("q.hlo").write_text(program)
    status, _, err = command("profile q.hlo --against xla")
    assert status == 1 and message in err


def test_a_cache_that_cannot_be_cleared_is_an_error(command, monkeypatch):
    def refuse():
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(store, "clear", refuse)
    status, _, err = command("cache clear")
    assert status == 1 and err.startswith("error: cannot clear") and "Permission denied" in err


def test_explain_takes_the_replicas_that_it_asks_for(command):
    swap = "y = collective-permute(s32[1] parameter(0)), source_target_pairs={{0,1},{1,0}}"
    Path("swap.hlo").write_text(swap)
    Path("declared.hlo").write_text(f"HloModule main, replica_count=2\nENTRY main {{ {swap} }}")
    assert "needs the option replicas" in command("explain swap.hlo").err
    assert "hlow.collective" in command("explain swap.hlo --replicas 2").out
    assert "hlow.collective" in command("explain declared.hlo").out
