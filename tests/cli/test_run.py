import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import hlow
from hlow.cli import arrays
from hlow.ir import DType

PROGRAM = """
func.func @main(%x: tensor<2xf32> loc("x"), %w: tensor<2xf32> loc("params['w']"))
    -> (tensor<2xf32> {jax.result_info = "file"}, tensor<2xi8>) {
  %d = stablehlo.subtract %x, %w : tensor<2xf32>
  %i = stablehlo.convert %d : (tensor<2xf32>) -> tensor<2xi8>
  return %d, %i : tensor<2xf32>, tensor<2xi8>
}"""
PRINTED = "file: f32[2]\n[4.5, 5. ]\nout1: s8[2]\n[4, 5]\n"
X, W = np.array([5.5, 7], np.float32), np.array([1, 2], np.float32)


@pytest.fixture(autouse=True)
def files(command):
    Path("p.mlir").write_text(PROGRAM)
    np.save("x.npy", X)
    np.save("w.npy", W.astype(">f4"))
    np.savez("both.npz", **{"params['w']": W, "x": X})
    np.savez("numbered.npz", X, W)
    save_file({"params.w": W}, "w.safetensors")


@pytest.mark.parametrize("inputs", ["x.npy w.npy", "both.npz", "numbered.npz", "w.safetensors x.npy"])
def test_inputs(command, inputs):
    assert command(f"run p.mlir {inputs}") == (0, PRINTED, "")


def test_numpy_s_default_types_are_converted_with_a_notice(command):
    np.savez("wide.npz", x=X.astype(np.float64), arg1=W.astype(np.int64), extra=W)
    status, out, err = command("run p.mlir wide.npz")
    assert (status, out) == (0, PRINTED)
    assert all(part in err for part in ("from float64 to f32", "from int64 to f32", "no input for extra"))


@pytest.mark.parametrize(("name", "load"), [("out.npz", np.load), ("out.safetensors", load_file)])
def test_results_are_saved_by_name(command, name, load):
    assert command(f"run p.mlir both.npz -o {name}").status == 0
    assert {key: x.tolist() for key, x in load(name).items()} == {"file": [4.5, 5], "out1": [4, 5]}


@pytest.mark.parametrize("name", ["out.npz", "out.safetensors"])
def test_bf16_survives_a_round_trip(command, name):
    Path("half.hlo").write_text("out0 = bf16[] parameter(0)\ny = bf16[] add(out0, out0)")
    np.save("half.npy", np.array(1.25, ml_dtypes.bfloat16))
    assert command(f"run half.hlo half.npy -o {name}").out == "out0: bf16[]\n2.5\n"
    assert command(f"run half.hlo {name}").out == "out0: bf16[]\n5.\n"


def test_random_inputs_follow_the_seed(command):
    first = command("run p.mlir x.npy --random 1")
    assert first.status == 0 and first == command("run p.mlir x.npy --random 1") != command(
        "run p.mlir x.npy --random 2"
    )


def test_symbolic_sizes_come_from_the_files(command):
    Path("any.mlir").write_text(PROGRAM.replace("<2x", "<?x"))
    assert command("run any.mlir both.npz") == (0, PRINTED, "")
    assert "symbolic size" in command("run any.mlir --random 0").err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("p.mlir x.npy", "no input for params['w'] (f32[2])"),
        ("p.mlir x.npy w.npy x.npy", "one input too many"),
        ("p.mlir long.npy w.npy", "input x must be f32[2], but long.npy is f32[3]"),
        ("p.mlir short.npy w.npy", "input x must be f32[2], but short.npy is s16[2]"),
        ("p.mlir huge.npy w.npy", "holds 1e+300, which f32 cannot"),
        ("p.mlir words.npy w.npy", "words.npy is <U1"),
        ("p.mlir other.npz", "other.npz holds a, b, but the program takes x"),
        ("p.mlir both.npz w.safetensors", "given twice"),
        ("p.mlir cut.npz", "cannot read cut.npz"),
        ("p.mlir p.mlir", "not a .npy, .npz or .safetensors file"),
        ("missing.mlir", "cannot read missing.mlir"),
        ("bad.mlir", "bad.mlir:4:31: error: %y is not defined"),
        ("p.mlir both.npz --device tpu", "tpu"),
        ("feed.hlo", "closed"),
        ("p.mlir both.npz -o out.txt", ".npz or .safetensors"),
        ("p.mlir both.npz -o nowhere/out.npz", "no folder nowhere"),
        (f"p.mlir both.npz -o {'long' * 99}/out.npz", "name too long"),
        ("p.mlir both.npz -o folder.npz", "cannot write folder.npz"),
    ],
)
def test_bad_input_leaves_no_file(command, line, message):
    arrays = {"long": np.ones(3, "f4"), "short": np.ones(2, "i2"), "huge": [1, 1e300], "words": ["a", "b"]}
    for name, array in arrays.items():
        np.save(name, array)
    np.savez("other.npz", a=X, b=W)
    Path("cut.npz").write_bytes(Path("both.npz").read_bytes()[:100])
    Path("bad.mlir").write_text(PROGRAM.replace("%x, %w :", "%x, %y :"))
    Path("feed.hlo").write_text("t = token[] after-all()\ny = (f32[], token[]) infeed(t)")
    Path("folder.npz").mkdir()
    before = sorted(os.listdir())
    status, out, err = command(f"run -o out.npz {line}")
    assert (status, out, sorted(os.listdir())) == (1, "", before) and message in err


def test_a_program_from_a_pipe_runs_on_the_cpu():
    line = [sys.executable, "-m", "hlow", "run", "-", "both.npz", "--device", "cpu"]
    done = subprocess.run(line, input=PROGRAM.encode("utf-16"), capture_output=True, check=True)
    assert (done.stdout.decode(), done.stderr) == (PRINTED, b"")


def test_colour_is_only_for_terminals_that_want_it(command, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[" in command("run [red]missing").err
    monkeypatch.setenv("NO_COLOR", "1")
    assert command("run [red]missing").err.startswith("error: cannot read [red]missing")


def test_help_version_and_devices(command):
    assert "hlow run model.mlir" in command("--help").out
    assert command("--version").out == f"hlow {hlow.__version__}\n"
    assert {"cpu", "interpreter"} <= set(command("devices").out.split())


def test_replicas_have_their_own_files(command):
    Path("swap.hlo").write_text("y = collective-permute(s32[1] parameter(0)), source_target_pairs={{0,1},{1,0}}")
    for replica in 0, 1:
        np.save(f"x{replica}.npy", np.int32([replica + 5]))
    outcome = command("run swap.hlo x{replica}.npy --replicas 2 -o y.npz")
    assert outcome.status == 0
    assert "replica 1: out0" in outcome.out
    assert [np.load(f"y.{replica}.npz")["out0"].tolist() for replica in (0, 1)] == [[6], [5]]


@pytest.mark.parametrize(
    ("dtype", "value", "shown"),
    [("f4e2m1fn", 6.9, "6."), ("f4e2m1fn", 100.0, None), ("f8e4m3fn", np.inf, None), ("f8e5m2", np.inf, "inf")],
)
def test_a_small_float_may_round_but_not_overflow(command, dtype, value, shown):
    Path("same.hlo").write_text(f"x = {dtype}[] parameter(0)")
    np.save("value.npy", value)
    status, out, err = command("run same.hlo value.npy")
    assert (status, out) == ((0, f"out0: {dtype}[]\n{shown}\n") if shown else (1, ""))
    assert shown or f"holds {value}, which {dtype} cannot" in err


def test_results_with_one_name_are_all_kept(command):
    Path("twins.mlir").write_text(PROGRAM.replace("tensor<2xi8>) {", 'tensor<2xi8> {jax.result_info = "file"}) {'))
    assert command("run twins.mlir both.npz -o out.npz").out == PRINTED.replace("file", "out0")
    assert list(np.load("out.npz")) == ["out0", "out1"]


def test_what_is_sent_to_the_outfeed_is_printed(command):
    Path("out.hlo").write_text("x = f32[2] parameter(0)\no = token[] outfeed(x, token[] after-all())")
    assert command("run out.hlo w.npy") == (0, "outfeed 0: f32[2]\n[1., 2.]\n", "")


@pytest.mark.parametrize("name", ["out.npz", "out.safetensors"])
def test_what_is_sent_to_the_outfeed_is_saved_whole(command, name):
    Path(
        "out.mlir"
    ).write_text("""func.func @main(%x: tensor<2xf32>) -> (tensor<2xf32> {jax.result_info = "outfeed 0"}) {
      %i = stablehlo.iota dim = 0 : tensor<2000xi32>
      %t = stablehlo.create_token : !stablehlo.token
      %u = "stablehlo.outfeed"(%i, %t) : (tensor<2000xi32>, !stablehlo.token) -> !stablehlo.token
      %v = "stablehlo.outfeed"(%x, %i, %u) : (tensor<2xf32>, tensor<2000xi32>, !stablehlo.token) -> !stablehlo.token
      return %x : tensor<2xf32>
    }""")
    assert command(f"run out.mlir w.npy -o {name}")[0] == 0
    saved, count = {key: x.tolist() for key, x in arrays.load(Path(name)).items()}, list(range(2000))
    assert saved == {"outfeed 0": [1, 2], "outfeed 0_": count, "outfeed 1.0": [1, 2], "outfeed 1.1": count}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    ("redirection", "outcome"), [(">/dev/full", (1, "error: [Errno 28] No space left on device\n")), (">&-", (0, ""))]
)
def test_output_with_nowhere_to_go_gives_no_traceback(redirection, outcome):
    line = ["sh", "-c", f'"$0" -m hlow run p.mlir both.npz {redirection}', sys.executable]
    done = subprocess.run(line, capture_output=True, text=True, env=os.environ | {"PYTHONUNBUFFERED": ""})
    assert (done.returncode, done.stderr) == outcome


@pytest.mark.parametrize(("dtype", "value"), [("s8", 128), ("u4", 16), ("u32", -1), ("s32", 0.5), ("pred", 2)])
def test_an_integer_input_may_not_change(command, dtype, value):
    Path("same.hlo").write_text(f"x = {dtype}[2] parameter(0)")
    np.save("value.npy", [1, value])
    status, _, err = command("run same.hlo value.npy")
    assert status == 1 and "input x must be" in err and f"holds {value}, which {dtype} cannot" in err


@pytest.mark.parametrize(
    ("dtype", "array", "message"),
    [
        ("f16", np.ones(2, ml_dtypes.bfloat16), "raw bytes (V2) with no type, as np.save writes bf16"),
        ("u16", np.ones(2, ml_dtypes.bfloat16), "raw bytes"),
        ("f8e4m3fn", np.ones(2, ml_dtypes.bfloat16), "raw bytes"),
        ("bf16", np.ones(2, ml_dtypes.float8_e4m3fn), "raw bytes (V1) with no type;"),
        ("s8", np.ones(2, ml_dtypes.float8_e4m3fn), "raw bytes"),
        ("pred", np.ones(2, ml_dtypes.int4), "raw bytes"),
        ("f8e5m2", np.ones(2, ml_dtypes.float8_e4m3fn), "raw bytes"),
        ("f8e5m2", np.ones(2, ml_dtypes.float8_e5m2), "NumPy cannot read the f8e5m2 that it writes"),
        ("s4", np.ones(2, ml_dtypes.float8_e4m3fn), "0x38 is no s4"),
        ("f32", np.zeros(2, "V4"), "raw bytes (V4)"),
        ("f64", np.zeros(2, "f4,f4"), "structured array"),
        ("bf16", np.zeros(2, [("a", "f2")]), "structured array"),
    ],
)
@pytest.mark.parametrize("name", ["value.npy", "value.npz"])
def test_raw_bytes_are_not_taken_for_another_type(command, dtype, array, message, name):
    Path("same.hlo").write_text(f"x = {dtype}[2] parameter(0)")
    (np.save if name.endswith("y") else np.savez)(name, array)
    status, out, err = command(f"run same.hlo {name}")
    assert (status, out) == (1, "") and name in err and message in err


@pytest.mark.parametrize("name", ["value.npy", "value.npz"])
@pytest.mark.parametrize("order", "<>")
def test_bf16_is_read_in_either_byte_order(command, name, order):
    Path("same.hlo").write_text("x = bf16[2,2] parameter(0)")
    array = np.asfortranarray(np.array([[1, 2], [3, 100]], ml_dtypes.bfloat16))
    (np.save if name.endswith("y") else np.savez)(name, array.astype(array.dtype.newbyteorder(order)))
    assert command(f"run same.hlo {name}") == (0, "out0: bf16[2,2]\n[[  1.,   2.],\n [  3., 100.]]\n", "")


@pytest.mark.parametrize("dtype", [each for each in DType if each.numpy.kind == "V"])
def test_raw_bytes_stand_for_a_type_that_numpy_cannot_name(command, dtype):
    Path("same.hlo").write_text(f"x = {dtype}[] parameter(0)\ny = f32[] convert(x)")
    value = -2 if dtype.is_signed else 2
    np.save("value.npy", np.array(value, dtype.numpy))
    status, out, err = command("run same.hlo value.npy")
    assert (status, out) == (0, f"out0: f32[]\n{value}.\n")
    assert (f"taken as {dtype}" in err) == (dtype is not DType.BF16)  # only it has its width to itself
