from pathlib import Path

import numpy as np
import pytest

import hlow
from hlow.tools.check import rounding

LOOP = """
more { s = f32[] parameter(0)  n = f32[] constant(9)  go = pred[] compare(s, n), direction=LT }
inner {
  p = f32[] parameter(0)
  q = f32[] custom-call(p), custom_call_target="flaky", metadata={source_file="model.py" source_line=7}
  one = f32[] constant(1)
  r = f32[] add(q, one)
}
branch { b = f32[] parameter(0)  c = f32[] call(b), to_apply=inner }
step { s = f32[] parameter(0)  i = s32[] constant(5)  t = f32[] conditional(i, s), branch_computations={branch} }
ENTRY main {
  x = f32[] parameter(0)
  a = f32[] abs(x)
  w = f32[] while(a), condition=more, body=step
  y = f32[] exponential(w)
}
"""


@pytest.fixture
def flaky(command):
    """An instruction that is wrong on the CPU, but only from 2 on."""
    hlow.register_custom_call("flaky", lambda x: x, device="interpreter")
    hlow.register_custom_call("flaky", lambda x: x + np.float32(0.01 * (x >= 2)), device="cpu")
    Path("loop.hlo").write_text(LOOP)
    np.save("zero.npy", np.float32(0))
    yield
    for device in ("interpreter", "cpu"):
        hlow.register_custom_call("flaky", None, device=device)


def test_the_first_instruction_to_differ_is_named(command, flaky):
    status, out, _ = command("check loop.hlo zero.npy --device cpu")
    lines = out.splitlines()
    assert status == 1 and lines[0].startswith("loop.hlo:5:13: error: %q = f32[] custom-call is the first")
    assert lines[3:] == [
        "got 2.01, expected 2.0",
        "in inner, called at line 9",
        "in branch 0 of the conditional at line 10",
        "in iteration 2 of the loop at line 14",
        "from model.py:7",
    ]


def test_a_difference_within_the_tolerance_passes(command, flaky):
    assert command("check loop.hlo zero.npy --device cpu --tolerance 0.1").status == 0


def test_inputs_are_random_if_none_are_given(command):
    Path("p.hlo").write_text("x = f32[40] parameter(0)\ny = f32[40] log(x)")
    assert command("check p.hlo --device cpu") == (0, "ok: every result of main agrees with the interpreter's\n", "")


CHECKS = {
    "check.expect_eq_const %x, dense<[1.0, 0x7FC00000]> : $T": True,
    "check.expect_eq_const %x, dense<1.0> : $T": False,
    "check.expect_eq %x, %y : $T": False,
    "check.expect_almost_eq %x, %y : $T": True,
    "check.expect_almost_eq %x, %y, tolerance = 1.0e-8 : $T": False,
    "check.expect_almost_eq_const %x, dense<[1.05, 0x7FC00000]> : $T": False,
    "check.expect_almost_eq_const %x, dense<[1.05, 0x7FC00000]> : $T {tolerance = 0.1 : f64}": True,
    "check.expect_close %x, %y : $T, $T": False,
    "check.expect_close %x, %y, max_ulp_difference = 2 : $T, $T": True,
    "check.expect_close %x, %y, max_ulp_difference = 9, min_ulp_difference = 3 : $T, $T": False,
    "stablehlo.custom_call @check.expect_close(%x, %y) {has_side_effect = true} : ($T, $T) -> ()": True,
    "stablehlo.custom_call @check.expect_eq(%x, %y) {has_side_effect = true} : ($T, $T) -> ()": False,
    "stablehlo.custom_call @check.expect_eq(%x, %y) : ($T, $T) -> ()": False,
}


def spec_test(check):
    return f"""func.func @test() {{
      %x = stablehlo.constant dense<[1.0, 0x7FC00000]> : $T
      %y = stablehlo.constant dense<[0x3F800002, 0x7FC00000]> : $T
      {check}
      func.return
    }}\n""".replace("$T", "tensor<2xf32>")


@pytest.mark.parametrize("device", ["interpreter", "cpu"])
@pytest.mark.parametrize(("check", "passes"), CHECKS.items())
def test_check_op(command, check, passes, device):
    Path("t.mlir").write_text(spec_test(check))
    status, out, _ = command(f"check t.mlir --device {device}")
    assert (status, "t.mlir:4:7: error: the check failed" in out) == (not passes, not passes)


def test_each_part_of_each_file_runs_by_itself(command):
    good, bad = spec_test("check.expect_eq %x, %x : $T"), spec_test("check.expect_eq %x, %y : $T")
    Path("a.mlir").write_text("// RUN: something\n" + "// -----\n".join([bad, "nonsense\n", good]))
    Path("b.mlir").write_text(good + good.replace("@test", "@other"))
    status, out, _ = command("check a.mlir b.mlir")
    assert status == 1 and "at [0], got 1.0, expected 1.0000002" in out and "a.mlir:9:" in out
    assert out.endswith("FAIL a.mlir: 1 of 3 passed\nok b.mlir: 2 of 2 passed\n3 passed, 2 failed\n")


@pytest.mark.parametrize("comment", ["// -----// IR Dump After Canonicalizer //----- //", "// ------------"])
def test_a_comment_of_dashes_does_not_make_a_test_file(command, comment):
    program = "func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"
    Path("dump.mlir").write_text(f"{comment}\n{program}")
    assert command("check dump.mlir -d cpu").out == "ok: every result of main agrees with the interpreter's\n"


def test_a_check_that_cannot_fail_says_so(command):
    Path("p.hlo").write_text("x = f32[4] parameter(0)")
    assert "compares the interpreter with itself" in command("check p.hlo").err


def test_an_unknown_device_is_not_a_failed_test(command):
    Path("t.mlir").write_text(spec_test("check.expect_eq %x, %x : $T"))
    status, out, err = command("check t.mlir -d tpu")
    assert (status, out) == (1, "") and "tpu" in err


@pytest.mark.parametrize(
    ("dtype", "got", "wanted", "passes"),
    [
        ("i64", "9007199254740993", "9007199254740992", True),
        ("i64", "9007199254740994", "9007199254740992", False),
        ("f32", "0x80000001", "0.0", True),
        ("f32", "0x80000001", "0x00000001", False),
        ("f32", "0x7F7FFFFF", "0x7F800000", False),
        ("complex<f32>", "(1.0, 0x3F800001)", "(1.0, 1.0)", True),
        ("complex<f32>", "(1.0, 0x3F800002)", "(1.0, 1.0)", False),
    ],
)
def test_closeness_is_counted_in_steps_of_any_type(command, dtype, got, wanted, passes):
    Path("t.mlir").write_text(f"""func.func @test() {{
      %x = stablehlo.constant dense<{got}> : tensor<{dtype}>
      %y = stablehlo.constant dense<{wanted}> : tensor<{dtype}>
      check.expect_close %x, %y : tensor<{dtype}>, tensor<{dtype}>
      func.return }}""")
    status, out, _ = command("check t.mlir")
    assert (status, "the check failed" in out) == (not passes, not passes)


@pytest.mark.parametrize(
    ("dtype", "error", "shown"), [("s32", 1, "got 1, expected 0"), ("c64", 1j, "got 1j, expected 0j")]
)
def test_integers_and_both_parts_of_a_complex_number_are_compared(command, flaky, dtype, error, shown):
    hlow.register_custom_call("flaky", lambda x: x + error, device="cpu")
    Path("p.hlo").write_text(f'y = {dtype}[] custom-call({dtype}[] parameter(0)), custom_call_target="flaky"')
    np.save("zero.npy", 0)
    status, out, _ = command("check p.hlo zero.npy --device cpu")
    assert status == 1 and shown in out


# The second moment's update cancels, and an FMA keeps bits there that the interpreter rounds away.
STEP = """
g = $T[$N] parameter(0)
v = $T[$N] parameter(1)
moment = subtract(multiply(g, g), v)
step = divide(g, sqrt(abs(moment)))
"""


@pytest.mark.parametrize("size", ["50", "<=64"])
@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_rounding_that_cancellation_magnifies_is_no_fault(command, dtype, size):
    Path("step.hlo").write_text(STEP.replace("$T", dtype).replace("$N", size))
    g = np.random.default_rng(0).uniform(1, 2, 50).astype(f"float{dtype[1:]}")
    np.savez("step.npz", g=g, v=g * g * (1 + 100 * np.finfo(g.dtype).eps))
    status, _, err = command("check step.hlo step.npz -d cuda-sim")
    assert status == 0 and "rounding alone explains" in err
    assert command("check step.hlo step.npz -d cuda-sim --tolerance 1e-4").status == 1


def test_rounding_excuses_only_the_elements_that_it_moves(command, flaky):
    Path("step.hlo").write_text(
        STEP.replace("$T", "f32").replace("$N", "3") + 'y = f32[3] custom-call(step), custom_call_target="flaky"'
    )
    g = np.float32([1e-9, 3, 1])
    np.savez("step.npz", g=g, v=g * g * np.float32([1e9, 0.9, 1e3]))
    status, out, _ = command("check step.hlo step.npz -d cpu")
    assert status == 1 and "%y = f32[3] custom-call" in out and "1 of 3 elements differ; at [1]" in out


def test_a_loop_that_needs_exact_results_to_end_still_ends(command, flaky, monkeypatch):
    monkeypatch.setattr(rounding, "_MOST_CALLS", 20)
    Path("loop.hlo").write_text("""
        unequal {
          x = f32[40] parameter(0)
          far = compare(multiply(x, x), add(x, x)), direction=NE
          any = reduce(far, pred[] constant(false)), dimensions={0},
              to_apply={ a = pred[] parameter(0)  b = pred[] parameter(1)  c = or(a, b) }
        }
        two { x = f32[40] parameter(0)  y = f32[40] broadcast(f32[] constant(2)), dimensions={} }
        ENTRY main {
          w = while(f32[40] parameter(0)), condition=unequal, body=two
          y = f32[40] custom-call(w), custom_call_target="flaky"
        }""")
    assert "got 2.01, expected 2.0" in command("check loop.hlo -d cpu").out
