import importlib
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import hlow

jax = pytest.importorskip("jax")
jnp = jax.numpy

X = np.ones(4, np.float32)


def lines_named(error):
    """The text of each line of this file that the message names."""
    lines = Path(__file__).read_text().split("\n")
    return [lines[int(n) - 1].strip() for n in re.findall(r"test_source_lines.py:(\d+)", str(error).split("\n")[0])]


def trapped(function, *arguments):
    with pytest.raises(jax.errors.JaxRuntimeError, match="made a NaN") as caught:
        jax.block_until_ready(hlow.jit(function, compiler_options={"trap_nans": True})(*arguments))
    return lines_named(caught.value)


@pytest.fixture
def library(tmp_path, monkeypatch):
    """An installed package, with more frames of its own than a location holds."""
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "deep_library.py").write_text(
        "import jax\n"
        "def log(x, depth=30): return log(x, depth - 1) if depth else jax.numpy.log(x)\n"
        "unknown = jax.jit(lambda x: jax.ffi.ffi_call('unheard_of', x)(x))\n"
    )
    monkeypatch.syspath_prepend(folder)
    return importlib.import_module("deep_library")


def test_a_nan_in_a_gradient_is_blamed_on_the_call_that_made_it():
    def loss(x):
        fine = jnp.linalg.norm(x)
        at_zero = jnp.linalg.norm(x - 1)
        return fine + at_zero + jnp.linalg.norm(x + 1)

    assert trapped(jax.grad(loss), X) == ["at_zero = jnp.linalg.norm(x - 1)"]


def test_a_nan_in_a_library_is_blamed_on_the_users_line(library):
    def f(x):
        return library.log(-x)

    assert trapped(f, X) == ["return library.log(-x)"]


def test_an_op_in_a_librarys_jitted_function_is_named_by_its_calls(library):
    def f(x):
        y = library.unknown(x)
        return library.unknown(y)

    with pytest.raises(hlow.UnsupportedError, match="unheard_of") as caught:
        hlow.jit(f)(X)
    assert lines_named(caught.value) == ["y = library.unknown(x)", "return library.unknown(y)"]
    assert "unheard_of" in str(pickle.loads(pickle.dumps(caught.value)))


def test_an_error_while_running_names_its_line():
    def f(x):
        def step(carry, _):
            return jax.pure_callback(lambda _: 1 / 0, carry, carry), None

        return jax.lax.scan(step, x, length=2)[0]

    with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError") as caught:
        hlow.jit(f)(X).block_until_ready()
    assert lines_named(caught.value) == ["return jax.pure_callback(lambda _: 1 / 0, carry, carry), None"]


def test_xla_keeps_the_librarys_frames(library):
    hlow.jit(library.log)(X)
    assert "deep_library.py" in jax.jit(lambda x: library.log(x, 2)).lower(X).as_text(debug_info=True)
