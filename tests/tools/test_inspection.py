import html
import json
import random
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.browser import browse
from support.gpu_programs import code_for
from support.pipeline import cpu_code
from support.random_programs import random_program

import hlow
from hlow.tools.inspection import explain, profile
from hlow.tools.inspection.reasons import unfused_in
from hlow.tools.inspection.roofline import Roofline

LAYERS = """HloModule layers
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
less { p = f32[] parameter(0)  q = f32[] parameter(1)  ROOT r = pred[] compare(p, q), direction=LT }
ENTRY main {
  x = f32[64,96] parameter(0)
  w = f32[96,128] parameter(1)
  d = f32[64,128] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0},
    metadata={source_file="net.py" source_line=7}
  t = f32[64,128] abs(d)
  s = f32[64,128] sort(t), dimensions={0}, to_apply=less
  n = f32[64,128] negate(s)
  ROOT both = (f32[64,128], f32[64,96]) tuple(n, x)
}"""
HOSTILE = "</script><script>document.body.remove()</script><img src=x>\x1b[2J{{data}}"


@pytest.fixture(autouse=True)
def _known_limits(monkeypatch):
    for module in explain, profile:
        monkeypatch.setattr(module, "measure_roofline", lambda _: Roofline(1e10, 1e11))


def test_kernels_copies_and_reasons_are_listed():
    report = hlow.compile(LAYERS, "cpu").explain()
    data = json.loads(json.dumps(report.data()))
    dot, sort, negate = (next(x for x in data["steps"] if op in x["ops"]) for op in ("dot", "sort", "negate"))
    assert (dot["flops"], dot["bytes"]) == (2 * 64 * 128 * 96, 4 * (64 * 96 + 96 * 128 + 64 * 128))
    assert (dot["lines"], dot["sources"], dot["outputs"]) == ([7], ["net.py:7"], ["f32[64,128]"])
    assert negate["after"] == [sort["number"]]
    assert data["unfused"][-1]["reason"] == "nothing fuses after the sort"
    (copy,) = (x for x in data["steps"] if x["kind"] == "copy")
    assert copy["outputs"] == ["f32[64,96]"] and copy["reason"] in str(report) and "net.py:7" in str(report)
    memory = data["memory"]
    assert (
        4 * 64 * 128 <= max(memory["timeline"]) == sum(x["bytes"] for x in memory["live_at_peak"]) <= memory["scratch"]
    )


def running_rows(x):
    return lax.fori_loop(0, 7, lambda i, y: y.at[i + 1].set(jnp.sin(y[i])), x)


def test_a_step_in_a_loop_is_counted_and_traced_each_time():
    x = np.ones((8, 100), np.float32)
    report = hlow.compile(hlow.lower(running_rows, x), "cpu", donate=0).profile(x)
    assert (x == 1).all()
    (step,) = (x for x in report.data()["steps"] if "sine" in x["ops"])
    assert step["runs"] == 7 and step["within"] and step["bytes"] < x.nbytes / 2
    events = report.trace()["traceEvents"]
    assert len(events) == sum(timing.runs for timing in report.timings)
    assert sum("sine" in event["name"] for event in events) == 7
    assert all(a["ts"] <= a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(events))


def test_a_program_with_side_effects_is_profiled_in_one_call():
    calls = []
    hlow.register_custom_call("profiled", lambda x: calls.append(x) or x)
    call = 'custom-call(x), custom_call_target="profiled", custom_call_has_side_effect=true'
    report = hlow.compile(
        f"HloModule m\nENTRY e {{\n x = f32[] parameter(0)\n ROOT y = f32[] {call} }}", "cpu"
    ).profile(3.0)
    assert calls == [3] and "profiled" in str(report)


def test_a_step_with_no_result_is_explained_and_profiled():
    run = hlow.compile("x = f32[2] parameter(0)\no = token[] outfeed(x, token[] after-all())", "cpu")
    assert [(step.ops, step.inputs, step.outputs) for step in run.explain().steps] == [(["outfeed"], ["f32[2]"], [])]
    assert [timing.runs for timing in run.profile(np.float32([1, 2])).timings] == [1]
    assert run.outfeed.get().tolist() == [1, 2]


def reasons_in(f, *shapes, device="cpu"):
    run = hlow.compile(hlow.lower(f, *(np.ones(shape, np.float32) for shape in shapes)), device)
    return [each.reason for each in run.explain().unfused]


def test_each_stored_value_has_its_reason():
    assert "the cholesky reads it from memory" in reasons_in(lambda x: jnp.linalg.cholesky(jnp.exp(x)), (64, 64))
    assert reasons_in(lambda x, i: jnp.exp(x).at[i.astype(int)].add(1, wrap_negative_indices=False), 999, 9) == [
        "the scatter updates it in memory"
    ]
    assert reasons_in(lambda x: x - x.sum(), 100_000) == [
        "a reduce's result is read through a broadcast, not once for each element"
    ]
    assert reasons_in(lambda x: jnp.sort(jnp.tanh(x)), 999) == ["the sort would compute it an element at a time"]
    assert reasons_in(lambda x: jnp.cumsum(x.sum(0)), (300, 300)) == [
        "the cumulative needs loops of its own, as does the reduce before it"
    ]


def test_a_value_that_is_read_again_or_kept_has_its_reason():
    assert set(reasons_in(lambda x: lax.complex(x @ x, x.T @ x), (99, 99))) == {
        "a dot's result is read through a concatenate, not once for each element"
    }
    assert "it must be in memory anyway: as a result, or for control flow, a call or another kernel" in reasons_in(
        lambda x: (y := x @ x, jnp.flip(y) + 1), (99, 99)
    )


def test_a_reason_names_the_limit_that_was_met():
    assert set(reasons_in(lambda *xs: sum(xs), *[99] * 150)) == {"one kernel would have too many operands"}
    assert reasons_in(lambda x, b: x + jnp.exp(b), (300, 70), 70) == [
        "its elements are read many times, and storing it costs less than computing it each time"
    ]


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
def test_a_reason_survives_the_merging_of_fusions(device):
    def f(x):
        y = jnp.sort(x)
        return y - y.max(1, keepdims=True)

    assert reasons_in(f, (512, 300), device=device) == ["nothing fuses after the sort"]


@pytest.mark.parametrize("generate", [cpu_code, code_for])
def test_no_value_is_stored_without_a_reason(generate):
    modules = [random_program(random.Random(seed), longest=30).module for seed in range(25)]
    reasons = {each.reason for module in modules for each in unfused_in(generate(module).plan)}
    assert len(reasons) > 5 and "" not in reasons


@pytest.mark.parametrize(
    ("f", "shapes", "flops"),
    [
        (lambda x, w: lax.conv(x, w, (1, 1), "VALID"), [(2, 16, 12, 12), (32, 16, 3, 3)], 2 * (2 * 32 * 100) * 16 * 9),
        (lambda x, y: x @ y, [(200, 300), 300], 2 * 200 * 300),
        (lambda x, u: x.at[jnp.arange(5) * 2].add(u), [(99, 7), (5, 7)], 5 * 7),
        (jnp.sort, [999], 0),
    ],
)
def test_flops_follow_from_the_shapes(f, shapes, flops):
    report = hlow.compile(hlow.lower(f, *(np.ones(shape, np.float32) for shape in shapes)), "cpu").explain()
    assert sum(step.flops for step in report.steps) == flops


def test_loops_and_branches_are_shown_around_their_steps():
    def halve(x):
        return lax.cond(x[0] > 9, lambda x: x / 3, jnp.sin, x)

    module = hlow.lower(lambda x: lax.while_loop(lambda x: x[0] > 1, halve, x), np.ones(5000, np.float32))
    report = hlow.compile(module, "cpu").explain()
    places = {op: step.within for step in report.steps for op in step.ops}
    assert places["sine"] == ["loop 1", "switch 2 case 0"] and places["divide"] == ["loop 1", "switch 2 case 1"]
    heads = [line.split()[0] for line in report.emit("plan").splitlines() if line.endswith(":")]
    assert heads == ["test:", "while", "case", "case"]


def test_what_a_scan_stacks_is_live_throughout_its_loop():
    def stacked(x):
        return jnp.sort(lax.scan(lambda y, _: (jnp.sort(y * 2),) * 2, x, length=9)[1], 0)

    report = hlow.compile(hlow.lower(stacked, np.ones(1000, np.float32)), "cpu").explain()
    assert min(report.memory.timeline[step.number] for step in report.steps if step.within) >= 9 * 1000 * 4


def test_symbolic_sizes_are_settled_by_arguments():
    run = hlow.compile("""func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
        %y = stablehlo.negate %x : tensor<?xf32>
        return %y : tensor<?xf32> }""")
    assert [step.flops for step in run.explain(np.ones(77, np.float32)).steps] == [77]
    with pytest.raises(hlow.ArgumentError, match="needs arguments"):
        run.explain()


def test_a_call_that_is_not_profiled_reads_no_clock():
    assert "clock_gettime" not in hlow.compile(LAYERS, "cpu").explain().emit("llvm")


def test_other_devices_explain_or_refuse():
    report = hlow.compile(hlow.lower(jnp.sin, np.float32(0)), "cuda-sim").explain()
    assert "ptx_kernel" in report.emit("llvm") and ".target sm_80" in report.emit("asm")
    matmul = hlow.lower(lambda x: x @ x, np.ones((256, 256), np.float32))
    assert [step.emitter for step in hlow.compile(matmul, "cuda-sim").explain().steps] == ["library"]
    with pytest.raises(hlow.UnsupportedError, match="runs as replicas"):
        hlow.compile(LAYERS, "cpu", replicas=2).profile()
    with pytest.raises(hlow.UnsupportedError, match="nothing to explain"):
        hlow.compile(LAYERS, "interpreter").explain()
    with pytest.raises(hlow.UnsupportedError, match="only on the device cpu"):
        hlow.compile(LAYERS, "interpreter").profile()


def hostile_report():
    module = hlow.parse(LAYERS.replace("net.py", HOSTILE.replace("\x1b", "\\033")))
    return hlow.compile(hlow.Module(HOSTILE, module.entry), "cpu").explain()


def test_names_cannot_command_a_terminal():
    assert "\x1b" not in str(hostile_report()) and "\\x1b[2J" in str(hostile_report())


def test_the_page_shows_names_as_text_and_answers_clicks(tmp_path):
    report = hostile_report()
    number = next(step.number for step in report.steps if "dot" in step.ops)
    clicks = f"""
        const box = document.querySelector('#graph [data-step="{number}"] rect');
        box.dispatchEvent(new MouseEvent("click", {{bubbles: true}}));
        return [...document.querySelectorAll("#tabs button")].map(
            button => (button.click(), document.getElementById("text").textContent));
    """
    (hlo, source, code), dom = browse(report.html(), clicks, tmp_path)
    assert "dot(" in hlo and f"{HOSTILE}:7" in source and "d = f32[64,128] dot(x, w)" in source and "define " in code
    assert f'<h1 id="name">{html.escape(HOSTILE, quote=False)}</h1>' in dom
    assert dom.count("<circle") == sum(step.flops > 0 for step in report.steps)
