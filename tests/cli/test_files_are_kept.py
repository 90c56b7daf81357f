"""No command replaces its input, or a file that the user did not name and hlow did not write."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hlow
from hlow.cli import arrays

SWAP = "out0 = f32[2] parameter(0)  y = collective-permute(out0), source_target_pairs={{0,1},{1,0}}"


@pytest.fixture(autouse=True)
def files(command):
    Path("p.hlo").write_text("x = f32[2] parameter(0)\ny = abs(x)")
    Path("swap.hlo").write_text(SWAP)
    Path("declared.hlo").write_text(f"HloModule m, replica_count=2\nENTRY e {{ {SWAP} }}")
    for name in "x", "x0", "x1":
        np.savez(name, arg0=np.float32([1, -2]))
    Path("folder").mkdir()


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(command, line, message):
    before = contents()
    status, out, err = command(line)
    assert (status, out, contents()) == (1, "", before) and message in err


def spelled(how, name):
    if how in ("symlink", "link"):
        getattr(os, how)(name, "alias.npz")
        return "alias.npz"
    return how + name


@pytest.mark.parametrize("how", ["", "folder/../", "absent/../", "symlink", "link"])
@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("run p.hlo x.npz -o", "x.npz"),
        ("explain p.hlo --html", "p.hlo"),
        ("explain p.hlo x.npz --html", "x.npz"),
        ("profile p.hlo --html", "p.hlo"),
        ("profile p.hlo x.npz --html page.html --trace", "x.npz"),
    ],
)
def test_an_input_is_no_output_under_any_name(command, monkeypatch, line, name, how):
    monkeypatch.setattr(hlow, "compile", lambda *_, **__: pytest.fail("it must be refused before any work"))
    assert_refused(command, f"{line} {spelled(how, name)}", f"the same file as the input {name}")


def test_standard_input_may_be_a_file(command, monkeypatch):
    with Path("p.hlo").open() as stream:
        monkeypatch.setattr(sys, "stdin", stream)
        assert_refused(command, "explain - --html p.hlo", "the same file as standard input")


def test_standard_output_may_be_a_file():
    Path("log").write_text("kept")
    with Path("log").open("a") as log:
        line = [sys.executable, "-m", "hlow", "explain", "p.hlo", "--html", "log"]
        done = subprocess.run(line, stdout=log, stderr=subprocess.PIPE, text=True)
    assert "the same file as standard output" in done.stderr and Path("log").read_text() == "kept"


def test_a_file_that_could_not_be_read_back_is_not_written(command):
    Path("m.mlir").write_text("""
        func.func @main(%x: tensor<2xf32>) -> (tensor<2xf32> {jax.result_info = "__metadata__"}) {
          return %x : tensor<2xf32>
        }""")
    assert_refused(command, "run m.mlir x.npz -o y.safetensors", "keeps the name __metadata__")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("profile p.hlo --html a --trace ./folder/../a", "the same file as the output a"),
        ("run swap.hlo x1.npz --replicas 2 -o x{replica}.npz", "the same file as the input x1.npz"),
        ("run declared.hlo x{replica}.npz -o x{replica}.npz", "the same file as the input x0.npz"),
        ("run declared.hlo x1.npz -o x{replica}.npz", "the same file as the input x1.npz"),
        ("run swap.hlo x.npz --replicas 2 -o absent/y.npz", "no folder absent"),
    ],
)
def test_every_output_is_checked(command, line, message):
    assert_refused(command, line, message)


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
@pytest.mark.parametrize("program", ["swap.hlo --replicas 2", "declared.hlo"])
def test_a_replica_replaces_only_what_hlow_wrote(command, program, suffix):
    line = f"run {program} x.npz -o y.{suffix}"
    assert command(line).status == command(line).status == 0
    assert_refused(command, f"run {program} y.1.{suffix} -o y.{suffix}", "as the input")
    Path("x.npz").replace(f"y.1.{suffix}")
    assert_refused(command, line.replace("x.npz", "x0.npz"), f"y.1.{suffix}: hlow did not write")
    assert command(f"run {program} x0.npz -o y.{{replica}}.{suffix}").status == 0  # now the user has named it


def test_a_failed_write_leaves_every_old_file(command, monkeypatch):
    assert command("run swap.hlo x.npz --replicas 2 -o y.npz").status == 0
    saved = []

    def fill_the_disk(path, values):
        path.write_text("half")
        saved.append(path)
        if len(saved) == 2:
            raise OSError("no room")

    monkeypatch.setattr(arrays, "save", fill_the_disk)
    assert_refused(command, "run swap.hlo x.npz --replicas 2 -o y.npz", "no room")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("name", ["model.h", "model.o"])
def test_an_export_keeps_a_file_of_the_user_s(command, name):
    Path(name).write_text("/* calls hlow */\n")
    assert_refused(command, "export p.hlo", f"{name}: hlow did not write")
    assert_refused(command, "export p.hlo -o absent/..", f"{name}: hlow did not write")
