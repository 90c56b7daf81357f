"""The compilation cache keeps what LLVM makes of a GPU program."""

import numpy as np
import pytest

import hlow
from hlow.llvm import machine_code
from hlow.system import fingerprint, store

X = np.arange(4096, dtype=np.float32)
TOTAL = """HloModule total
plus { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY main {
  x = f32[4096] parameter(0)
  zero = f32[] constant(0)
  ROOT y = f32[] reduce(x, zero), dimensions={0}, to_apply=plus
}"""


@pytest.mark.parametrize("device", ["cuda-sim", "cuda"])
def test_llvm_is_run_once_for_each_program(device, request, tmp_path, monkeypatch):
    if device == "cuda":
        request.getfixturevalue("cuda")
    monkeypatch.setenv("HLOW_CACHE", "on")
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fingerprint, "compiler_digest", lambda: "this code")
    emitted, emit = [], machine_code._emit
    monkeypatch.setattr(machine_code, "_emit", lambda *args, **kwargs: emitted.append(args) or emit(*args, **kwargs))

    def run(text, **options):
        emitted.clear()
        return np.asarray(hlow.compile(text, device, **options)(X)[0]).item(), bool(emitted)

    assert [run(TOTAL), run(TOTAL), run(TOTAL, cache=False)] == [(X.sum(), True), (X.sum(), False), (X.sum(), True)]
    assert run(TOTAL.replace("add", "maximum")) == (4095, True)
    for path in store.files():
        path.write_bytes(path.read_bytes()[:-1])
    assert [run(TOTAL), run(TOTAL)] == [(X.sum(), True), (X.sum(), False)]
