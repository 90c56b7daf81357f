import json
import os
import signal
import subprocess
import sys
import textwrap
from typing import NamedTuple

import pytest
from support.browser import browse

pytest.importorskip("jax")

HLOW = [sys.executable, "-m", "hlow"]
TRAIN = """\
import os, sys
import jax, jax.numpy as jnp, numpy as np
def loss(w, x):
    hidden = jnp.tanh(x @ w)
    return jnp.linalg.norm(hidden)
def step(w, x):
    value, gradient = jax.value_and_grad(loss)(w, x)
    jax.debug.print("loss {}", value, ordered=True)
    return w - gradient
step = jax.jit(step, donate_argnums=0)
w = jax.device_put(np.eye(64, dtype=np.float32))
for rows in 32, 32, 32, 5:
    old, w = w, step(w, np.random.default_rng(0).normal(size=(rows, 64)).astype(np.float32))
    assert old.is_deleted()
jax.effects_barrier()
print(hash(tuple(np.asarray(jax.jit(lambda w: -w)(w)).flat)))
os.chdir("/")
"""


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def run(folder, command, script, stdin=""):
    (folder / "train.py").write_text(textwrap.dedent(script))
    done = subprocess.run(command, cwd=folder, input=stdin, capture_output=True, text=True, timeout=600)
    return Outcome(done.returncode, done.stdout, done.stderr)


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    """What the training script prints when no tool is watching."""
    outcome = run(tmp_path_factory.mktemp("plain"), [*HLOW, "run", "train.py"], TRAIN)
    assert (outcome.status, outcome.out.count("loss"), outcome.err) == (0, 4, "")
    return outcome.out


def test_a_script_that_chooses_the_cpu_stays_on_hlow(tmp_path):
    script = """
        import os
        os.environ["JAX_PLATFORMS"] = "cpu"
        import jax.numpy as jnp
        print((jnp.ones(2) + 1).device.device_kind)
    """
    assert run(tmp_path, [*HLOW, "run", "train.py"], script) == (0, "hlow cpu\n", "")


@pytest.mark.parametrize("ending", ["", "sys.exit(3)", "sys.exit('why')", "sibling.fail()", "def"])
def test_a_script_runs_as_python_runs_it(tmp_path, ending):
    (tmp_path / "sibling.py").write_text("def fail(): raise OSError('no data')")
    (tmp_path / "elsewhere").mkdir()
    script = f"""
        import atexit, pickle, sys, sibling
        class Mine: pass
        atexit.register(lambda: print(len(pickle.dumps(Mine())), file=sys.stderr))
        print(__name__, __file__, __spec__, sys.argv, sys.path[0], input(), "jax" in sys.modules)
        {ending}
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    path, arguments = str(tmp_path / "train.py"), ["--help", "./a//b/", "", "--", "-d"]
    ours = run(tmp_path / "elsewhere", [*HLOW, "run", path, "--", *arguments], "", "typed")
    theirs = run(tmp_path / "elsewhere", [sys.executable, path, *arguments], "", "typed")
    notes = [line for line in ours.err.splitlines(True) if line.startswith("note: hlow compiled no program")]
    assert len(notes) == (not ending)
    assert ours[:2] == theirs[:2]
    assert sorted(ours.err.splitlines(True)) == sorted(theirs.err.splitlines(True) + notes)


@pytest.fixture(scope="module")
def profiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profiled")
    outcome = run(folder, [*HLOW, "profile", "train.py", "--json", "--html", "page.html"], TRAIN)
    assert outcome.status == 0, outcome.err
    return outcome, (folder / "page.html").read_text(encoding="utf-8")


def test_a_profile_counts_calls_and_recompiles_and_changes_nothing(profiled, printed):
    outcome, _ = profiled
    assert outcome.err == printed
    programs = json.loads(outcome.out)["programs"]
    assert [each["seconds"] for each in programs] == sorted((each["seconds"] for each in programs), reverse=True)
    step = next(each for each in programs if each["name"] == "jit_step")
    assert (step["calls"], step["recompiles"]) == (4, 1) and step["defined_at"].endswith("train.py:6")
    assert [(x["changed"], x["calls"]) for x in step["variants"]] == [(["x: f32[32,64]"], 3), (["x: f32[5,64]"], 1)]
    kernels = [each for each in step["variants"][0]["report"]["steps"] if each["kind"] == "kernel"]
    assert {each["runs"] for each in kernels} == {3}
    lines = [{os.path.basename(source) for source in each["sources"]} for each in kernels]
    assert all(lines) and set().union(*lines) == {"train.py:4", "train.py:5", "train.py:9"}


def test_the_page_lists_programs_and_shows_the_one_that_is_clicked(profiled, tmp_path):
    clicks = """
        const cells = row => [...row.cells].map(cell => cell.textContent);
        return [...document.querySelectorAll("#programs tr[tabindex]")].map(row => (row.click(), {
            row: cells(row), name: document.getElementById("name").textContent, is_visible: row.offsetHeight > 0,
            kernels: [...document.querySelectorAll("#rows tr")].map(each => cells(each).join(" ")),
        }));
    """
    seen, _ = browse(profiled[1], clicks, tmp_path)
    assert all(each["is_visible"] and each["name"] == each["row"][0] for each in seen)
    first, second = (each for each in seen if each["name"] == "jit_step")
    assert first["row"][2] == "3" and first["row"][4:] == ["1", "train.py:6", "x: f32[32,64]"]
    assert any("train.py:4" in kernel for kernel in first["kernels"])
    assert "f32[32,64]" in str(first["kernels"]) and "f32[32,64]" not in str(second["kernels"])


def test_a_script_that_fails_is_still_explained(tmp_path, printed):
    status, out, err = run(tmp_path, [*HLOW, "explain", "train.py"], TRAIN + "1 / 0")
    assert status == 1 and err.endswith("ZeroDivisionError: division by zero\n") and out.startswith(printed)
    assert "x: f32[32,64] | x: f32[5,64]" in out and "Peak memory" in out and "train.py:4" in out


def test_ctrl_c_in_an_endless_program_gives_its_profile(tmp_path):
    script = """
        import jax, numpy as np
        def body(state):
            jax.lax.cond(state[0] == 5, lambda: jax.debug.callback(lambda: print("in", flush=True)), lambda: None)
            return state[0] + (state[0] < 9), jax.numpy.sin(state[1])
        def endless(x): return jax.lax.while_loop(lambda state: state[0] < 10, body, (0, x))
        jax.block_until_ready(jax.jit(endless)(np.ones(999, np.float32)))
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    with subprocess.Popen([*HLOW, "profile", "train.py"], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "in\n"
            process.send_signal(signal.SIGINT)
            out = process.communicate(timeout=300)[0]
        finally:
            process.kill()
    assert process.returncode == 130 and any("sin" in line and "train.py:5" in line for line in out.split("\n"))


def test_a_check_changes_nothing_and_replays_callbacks(tmp_path, printed):
    status, out, err = run(tmp_path, [*HLOW, "check", "train.py"], TRAIN)
    assert (status, err) == (0, "") and out.startswith(printed) and "loss" not in out.removeprefix(printed)
    assert out.endswith("ok train.py: hlow agrees with XLA on 3 programs\n")
    assert ["jit_step", "(train.py:6)", "agrees", "3"] in [line.split()[:4] for line in out.split("\n")]


def test_a_check_finds_what_differs_and_says_what_it_skipped(tmp_path):
    script = """\
        import os; os.environ["JAX_NUM_CPU_DEVICES"] = "2"
        import jax, numpy as np
        from jax.extend.core import Primitive
        from jax.interpreters import mlir
        from jax.experimental.buffer_callback import buffer_callback
        odd, devices = Primitive("odd"), jax.devices()
        odd.def_abstract_eval(lambda x: x)
        mlir.register_lowering(odd, mlir.lower_fun(lambda x: x + 1, multiple_results=False))
        mlir.register_lowering(odd, mlir.lower_fun(lambda x: x + 2, multiple_results=False), platform="hlow")
        def wrong(x): return x, odd.bind(x)
        def prints_wrong(x): jax.debug.callback(lambda _: None, odd.bind(x))
        def cancels(x): return jax.numpy.exp(jax.numpy.log(x + 1.1)) - (x + 1.1)
        def asks(x): return jax.pure_callback(lambda x: print("asked") or np.sin(x), x, x) * 2
        def draws(x): return jax.lax.rng_uniform(0.0, 1.0, x.shape)
        def unused(x): return x * 3
        mesh = jax.sharding.Mesh(devices, "i")
        def spread(x): return jax.shard_map(abs, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))(x)
        x = np.arange(1000, dtype=np.float32)
        def fills(x): return buffer_callback(lambda *_: print("filled"), x)(x)
        for f in wrong, prints_wrong, cancels, asks, draws, spread, fills: jax.block_until_ready(jax.jit(f)(x))
        jax.jit(unused).lower(x).compile()
    """
    status, out, err = run(tmp_path, [*HLOW, "check", "train.py"], script)
    assert (status, err, out.count("asked"), out.count("filled")) == (1, "", 1, 1)
    difference = "1000 of 1000 elements differ; at [0], got 2.0, expected 1.0; hlow's interpreter disagrees with XLA"
    assert f"FAIL: jit_wrong (train.py:10): result 1: {difference}" in out
    assert f"FAIL: jit_prints_wrong (train.py:11): a callback's operand: {difference}" in out
    assert "within rounding: jit_cancels (train.py:12): result 0: " in out
    assert "skipped: jit_draws (train.py:14): it has a stateful op, rng" in out
    assert "skipped: jit_unused (train.py:15): it was never called" in out
    assert "skipped: jit_spread (train.py:17): it runs on several devices" in out
    assert "skipped: jit_fills (train.py:19): a buffer callback cannot be replayed" in out
    assert out.endswith("FAIL train.py: hlow differs from XLA on 2 of 4 programs, and 4 could not be compared\n")


def test_a_librarys_handler_runs_on_both_sides_and_its_error_fails_the_check(tmp_path):
    script = """\
        import jax, numpy as np, scipy.linalg
        from jaxlib.cpu import _lapack
        _lapack.initialize()
        jax.ffi.register_ffi_target("mine", _lapack.registrations()["lapack_spotrf_ffi"])
        x = np.eye(2, dtype=np.float32) * 4
        factor = jax.ffi.ffi_call("mine", (x, jax.ShapeDtypeStruct((), np.int32)))
        jax.jit(lambda x: factor(x, uplo=np.uint8(ord("L"))))(x)
        jax.jit(lambda x: factor(x))(x)
    """
    status, out, err = run(tmp_path, [*HLOW, "check", "train.py"], script)
    assert status == 1 and "train.py:8)" in err and "(train.py:8): its first call did not finish" in out
    assert "FAIL train.py: it did not finish; until then, hlow agrees with XLA on 1 program" in out


def test_a_check_that_compared_nothing_fails(tmp_path):
    assert run(tmp_path, [*HLOW, "check", "train.py"], "")[:2] == (1, "FAIL train.py: no program was compared\n")


@pytest.mark.parametrize(
    "line, message",
    [
        ("run train.py -o y.npz", "--output does not apply to a script"),
        ("run missing.py", "cannot read missing.py"),
        ("profile train.py --html train.py", "same file as the input"),
        ("explain train.py --html data.txt -- data.txt", "same file as the input"),
    ],
)
def test_a_mistake_is_reported_before_the_script_runs(command, tmp_path, line, message):
    (tmp_path / "train.py").write_text("print('ran')")
    (tmp_path / "data.txt").touch()
    status, out, err = command(line)
    assert (status, out) == (1, "") and message in err
