import subprocess
import sys

import numpy as np
import pytest

import hlow
from hlow.jax.xla_baseline import for_xla, seconds_on_xla

jax = pytest.importorskip("jax")

CALL = 'y = f32[2] custom-call(f32[2] parameter(0)), custom_call_target="unknown_to_xla"'


@pytest.mark.parametrize(
    "text, message", [(CALL, "XLA cannot run"), (CALL + ", custom_call_has_side_effect=true", "side effects")]
)
def test_what_cannot_be_raced_is_refused(text, message):
    with pytest.raises(hlow.UnsupportedError, match=message):
        seconds_on_xla(hlow.parse(text), [np.zeros(2, np.float32)])


def test_a_solve_with_no_transpose_is_raced():
    module = hlow.parse("x = f32[2,2] triangular-solve(f32[2,2] parameter(0), f32[2,2] parameter(1)), lower=true")
    assert seconds_on_xla(module, [np.eye(2, dtype=np.float32)] * 2) > 0


def test_lapack_is_raced_in_a_process_that_has_lowered_nothing(tmp_path):
    file = tmp_path / "qr.hlo"
    file.write_text(str(hlow.lower(jax.numpy.linalg.qr, np.eye(3, dtype=np.float32))))
    command = [sys.executable, "-m", "hlow", "profile", file, "--against", "xla"]
    assert "XLA: " in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_race_needs_jax(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(hlow.UnsupportedError, match=r"needs JAX: pip install"):
        seconds_on_xla(hlow.parse(CALL), [])


@pytest.mark.parametrize(
    "shapes, axes",
    [
        ([(9, 4), (3, 4, 2), (3,)], ((([1], [1]), ([], [])), [0], [0])),
        ([(2, 3, 9, 4), (2, 3, 4, 5), (2, 3, 3)], ((([3], [2]), ([0], [0])), [2], [1])),
        ([(9, 4), (2, 9), (3,)], ((([0], [1]), ([], [])), [0], [])),
        ([(4, 2, 9), (9, 5, 2), (2, 3)], ((([2], [0]), ([1], [2])), [2], [])),
        ([(9, 2, 4), (9, 4, 5), (3,)], ((([2], [1]), ([0], [0])), [0], [])),
    ],
)
def test_xla_gets_a_ragged_dot_as_a_dense_one(shapes, axes):
    def dot(*arrays):
        return jax.lax.ragged_dot_general(*arrays, jax.lax.RaggedDotDimensionNumbers(*axes))

    rng = np.random.default_rng(0)
    arrays = [rng.integers(1, 4, shape).astype(dtype) for shape, dtype in zip(shapes, ["f4", "f4", "i4"])]
    module = hlow.lower(dot, *arrays)
    assert " ragged-dot(" in str(module)
    dense, ragged = (hlow.compile(each, device="interpreter")(*arrays) for each in (for_xla(module), module))
    np.testing.assert_array_equal(dense, ragged)
    assert seconds_on_xla(module, arrays) > 0
