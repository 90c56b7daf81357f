import ctypes
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlow
from hlow.llvm.processors import host_features
from hlow.llvm.runtime_functions import addresses_of
from hlow.tools.export import features
from hlow.tools.export.ownership import BLANK_CHECKSUM

pytestmark = pytest.mark.skipif(platform.system() != "Linux" or not shutil.which("cc"), reason="needs Linux and cc")

# Reads each input from standard input, and writes each output.
MAIN = r"""
#include <stdio.h>
#include <stdlib.h>
#include "model.h"

int main(int argc, char **argv) {
    const void *inputs[MODEL_INPUT_COUNT];
    void *outputs[MODEL_OUTPUT_COUNT];
    for (int i = 0; i < MODEL_INPUT_COUNT; i++) {
        void *data = malloc(model_inputs[i].bytes);
        if (fread(data, 1, model_inputs[i].bytes, stdin) != model_inputs[i].bytes) return 100;
        inputs[i] = data;
    }
    for (int i = 0; i < MODEL_OUTPUT_COUNT; i++) outputs[i] = malloc(model_outputs[i].bytes);
    if (argc > 1) model_set_threads(atoi(argv[1]));
    int status = model_run(inputs, outputs, (char *)malloc(MODEL_SCRATCH_BYTES + 1) + 1);
    for (int i = 0; i < MODEL_OUTPUT_COUNT; i++) fwrite(outputs[i], 1, model_outputs[i].bytes, stdout);
    fputs(model_inputs[0].name, stderr);
    return status;
}
"""
RANDOM = np.random.default_rng(0)
W1, W2 = (RANDOM.standard_normal(dims, np.float32) / 8 for dims in ((64, 128), (128, 10)))
BATCH = RANDOM.standard_normal((512, 64), np.float32)
DOUBLE = "HloModule m\nENTRY e {\n x = f32[2] parameter(0), metadata={op_name=%s}\n ROOT y = f32[2] add(x, x)\n}"


def network(x):
    return jax.nn.softmax(jnp.tanh(x @ W1) @ W2)


def built(folder, compiler="cc", flags=("model.o", "-lm", "-lpthread"), runner=()):
    (folder / "main.c").write_text(MAIN)
    strict = "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"
    subprocess.run([compiler, *strict, "main.c", "-o", "main", *flags], cwd=folder, check=True)
    return lambda x, *words: subprocess.run([*runner, folder / "main", *words], input=x.tobytes(), capture_output=True)


def floats(done):
    assert done.returncode == 0
    return np.frombuffer(done.stdout, np.float32)


@pytest.fixture(scope="module")
def exported_network(tmp_path_factory):
    folder = tmp_path_factory.mktemp("network")
    assert [path.name for path in hlow.export(hlow.lower(network, BATCH), folder)] == [
        "model.h",
        "model.o",
        "libmodel.so",
    ]
    return folder


def test_a_c_program_runs_a_network_on_any_number_of_threads(exported_network):
    assert "#define MODEL_MAX_THREADS 32" in (exported_network / "model.h").read_text()
    run, (wanted,) = built(exported_network), hlow.compile(hlow.lower(network, BATCH), "cpu")(BATCH)
    np.testing.assert_allclose(wanted, network(BATCH), rtol=1e-4)
    for words in (), ("1",), ("3",), ("1000",), ("-1",):
        np.testing.assert_array_equal(floats(run(BATCH, *words)), wanted.ravel())


def test_the_shared_library_takes_calls_from_several_threads(exported_network):
    library = ctypes.CDLL(str(exported_network / "libmodel.so"))
    nbytes = int((exported_network / "model.h").read_text().split("(size_t)")[1].partition(")")[0])

    def call(x):
        out, scratch = np.empty((512, 10), np.float32), ctypes.create_string_buffer(nbytes)
        assert library.model_run(*(ctypes.byref(ctypes.c_void_p(each.ctypes.data)) for each in (x, out)), scratch) == 0
        return out

    batches = [BATCH * np.float32(i / 16) for i in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for x, out in zip(batches, pool.map(call, batches)):
            np.testing.assert_allclose(out, network(x), rtol=1e-4)


def test_a_network_runs_on_any_aarch64(tmp_path):
    if not all(map(shutil.which, ["aarch64-linux-gnu-gcc", "qemu-aarch64"])):
        pytest.skip("needs aarch64-linux-gnu-gcc and qemu-aarch64")
    hlow.export(hlow.lower(network, BATCH), tmp_path, triple="aarch64-linux-gnu", cpu="apple-m2")
    oldest = ["qemu-aarch64", "-cpu", "cortex-a53"]
    run = built(tmp_path, "aarch64-linux-gnu-gcc", ["model.o", "-static", "-lm", "-lpthread"], oldest)
    np.testing.assert_allclose(floats(run(BATCH, "2")), network(BATCH).ravel(), rtol=1e-4)


def test_an_ode_solver_gives_its_solution_or_a_failure_status(tmp_path):
    diffrax = pytest.importorskip("diffrax")

    def solve(start):
        term, steps = diffrax.ODETerm(lambda t, y, _: y * y), diffrax.PIDController(rtol=1e-6, atol=1e-6)
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.1, start, stepsize_controller=steps).ys

    module = hlow.lower(solve, np.zeros(2, np.float32))
    with pytest.raises(hlow.UnsupportedError, match=r"JAX callback needs Python.*callbacks_fail"):
        hlow.export(module, tmp_path)
    hlow.export(module, tmp_path, callbacks_fail=True)
    run, start = built(tmp_path, flags=["-L.", "-lmodel", "-Wl,-rpath,$ORIGIN"]), np.float32([0.5, -1])
    np.testing.assert_allclose(floats(run(start)), start / (1 - start), rtol=1e-4)
    assert run(np.float32([2, 0])).returncode == 1  # it blows up at t = 1/2


def test_a_small_solve_needs_no_library(tmp_path):
    matrix = np.float32([[4, 1, 0], [1, 3, 1], [0, 2, 5]])
    hlow.export(hlow.lower(lambda a: jnp.linalg.solve(a, jnp.ones(3)), matrix), tmp_path)
    np.testing.assert_allclose(floats(built(tmp_path)(matrix)), np.linalg.solve(matrix, np.ones(3)), rtol=1e-5)


def test_a_batch_of_small_decompositions_needs_no_library(tmp_path):
    matrices = np.random.default_rng(0).standard_normal((5, 3, 3), np.float32)
    hlow.export(hlow.lower(jnp.linalg.svdvals, matrices), tmp_path)
    np.testing.assert_allclose(floats(built(tmp_path)(matrices)), np.linalg.svdvals(matrices).ravel(), atol=1e-5)


def test_a_large_factorisation_calls_lapack(tmp_path):
    if subprocess.run(["cc", "-shared", "-llapack"], cwd=tmp_path).returncode:
        pytest.skip("needs LAPACK to link with")
    matrix = BATCH.T @ BATCH
    hlow.export(hlow.lower(jnp.linalg.eigvalsh, matrix), tmp_path)
    assert "Link with -llapack" in (tmp_path / "model.h").read_text()
    run = built(tmp_path, flags=["model.o", "-llapack", "-lm", "-lpthread"])
    np.testing.assert_allclose(floats(run(matrix)), np.linalg.eigvalsh(matrix), rtol=1e-4)


def test_names_stay_text_and_two_exports_link_together(tmp_path):
    hlow.export(DOUBLE % r'"a\"*/ ??/\\\n\303\251"', tmp_path)
    hlow.export(DOUBLE % '"x"', tmp_path, "other")
    done = built(tmp_path, flags=["-include", "other.h", "model.o", "other.o"])(np.float32([1, 2]))
    assert floats(done).tolist() == [2, 4] and done.stderr.decode() == 'a"*/ ??/\\\né'


@pytest.mark.parametrize(
    ("program", "keywords", "message"),
    [
        (DOUBLE % '"x"', {"name": "../up"}, "must be a C identifier"),
        (DOUBLE % '"x"', {"name": "2nd"}, "must be a C identifier"),
        (DOUBLE % '"x"', {"triple": "riscv64-linux-gnu"}, "x86_64- or aarch64-"),
        (DOUBLE % '"x"', {"triple": "x86_64-pc-windows-msvc"}, "exports for Linux"),
        (DOUBLE % '"x"', {"triple": "x86_64-unknown-linux-gnux32"}, "exports for Linux"),
        (DOUBLE % '"x"', {"triple": "aarch64-unknown-linux-coff"}, "exports for Linux"),
        (DOUBLE % '"x"', {"trap_nans": True}, "trap_nans needs Python"),
        ("HloModule m, replica_count=2\nENTRY e { y = u32[] replica-id() }", {}, "is for 2 devices"),
        (DOUBLE % '"x"', {"triple": "aarch64-linux-gnu", "cpu": "haswell"}, "must be one of generic"),
        (DOUBLE.replace("[2]", "[<=2]") % '"x"', {}, "not fixed"),
        (DOUBLE.replace("add(x, x)", 'custom-call(x), custom_call_target="mine"') % '"x"', {}, '"mine" needs hlow'),
    ],
)
def test_what_cannot_be_exported_is_refused(tmp_path, program, keywords, message):
    with pytest.raises(hlow.HlowError, match=message):
        hlow.export(program, tmp_path, **keywords)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("folder", [None, "a\0b"])
def test_the_folder_must_be_a_path(folder):
    with pytest.raises(hlow.ArgumentError, match="must be a path"):
        hlow.export(DOUBLE % '"x"', folder)


def test_a_callback_that_always_runs_is_no_error_report(tmp_path):
    module = hlow.lower(lambda x: jax.pure_callback(np.sin, jax.typeof(x), x), np.float32(0))
    with pytest.raises(hlow.UnsupportedError, match="JAX callback needs Python"):
        hlow.export(module, tmp_path, callbacks_fail=True)


def test_a_library_that_cannot_be_linked_costs_warnings(tmp_path, monkeypatch):
    hlow.export(DOUBLE % '"x"', tmp_path)
    failing = shutil.which("false")
    monkeypatch.setattr(shutil, "which", lambda name: failing)
    with pytest.warns(UserWarning, match="earlier export"), pytest.warns(UserWarning, match="could not be linked"):
        assert [path.name for path in hlow.export(DOUBLE % '"x"', tmp_path)] == ["model.h", "model.o"]
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert [path.name for path in hlow.export(DOUBLE % '"x"', tmp_path / "new")] == ["model.h", "model.o"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_no_file_is_replaced_unless_all_can_be(tmp_path):
    hlow.export(DOUBLE % '"x"', tmp_path)
    (tmp_path / "model.o").unlink()
    (tmp_path / "model.o").mkdir()
    before = contents(tmp_path)
    with pytest.raises(hlow.ArgumentError, match="it is a folder"):
        hlow.export(DOUBLE % '"y"', tmp_path)
    assert contents(tmp_path) == before


def test_an_export_replaces_an_earlier_one(tmp_path):
    hlow.export(DOUBLE % '"x"', tmp_path)
    (tmp_path / "model.h").unlink()
    for name in "y", "z":
        hlow.export(DOUBLE % f'"{name}"', tmp_path)
    assert built(tmp_path)(np.float32([1, 2])).stderr == b"z"


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("model.h", "echo 'int mine;' >> model.h"),
        ("model.h", "echo '/* for hlow */' > model.h"),
        ("model.h", "rm model.h && mkfifo model.h"),
        ("model.o", "cc -c mine.c -o model.o"),
        ("model.o", "ln -sf mine.c model.o"),
        ("libmodel.so", "cc -shared -fPIC mine.c model.o -Wl,-z,muldefs -o libmodel.so"),
    ],
)
def test_a_file_that_the_user_wrote_or_changed_stays(tmp_path, name, change):
    hlow.export(DOUBLE % '"x"', tmp_path)
    (tmp_path / "mine.c").write_text("int model_run(void) { return 0; }")
    subprocess.run(change, shell=True, cwd=tmp_path, check=True)
    before = contents(tmp_path)
    with pytest.raises(hlow.ArgumentError, match=f"{name}: hlow did not write"):
        hlow.export(DOUBLE % '"y"', tmp_path)
    assert contents(tmp_path) == before


def test_a_constant_that_looks_like_the_checksum_stays(tmp_path):
    text = np.frombuffer(BLANK_CHECKSUM.encode(), np.uint8)
    hlow.export(hlow.lower(lambda x: x + text, text), tmp_path)
    assert built(tmp_path)(text * 0).stdout == text.tobytes()


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64")
@pytest.mark.parametrize(
    ("cpu", "runs_on", "not_on"),
    [
        ("x86-64", ["Opteron_G1"], []),
        ("x86-64-v2", ["Nehalem"], ["Opteron_G1", "Penryn"]),
        ("znver3", ["Haswell"], ["Nehalem", "SandyBridge", "Haswell,-xsave", "Haswell,-fma", "Haswell,level=6"]),
        ("sapphirerapids", [], ["Nehalem", "Haswell"]),
    ],
)
def test_a_processor_runs_the_code_or_gives_a_status(tmp_path, cpu, runs_on, not_on):
    hlow.export(hlow.lower(network, BATCH), tmp_path, cpu=cpu)
    assert "#define MODEL_UNSUPPORTED_PROCESSOR 4" in (tmp_path / "model.h").read_text()
    for processor in runs_on:
        done = built(tmp_path, runner=["qemu-x86_64", "-cpu", processor])(BATCH, "2")
        np.testing.assert_allclose(floats(done), network(BATCH).ravel(), rtol=1e-4)
    for processor in not_on:
        assert built(tmp_path, runner=["qemu-x86_64", "-cpu", processor])(BATCH, "2").returncode == 4, processor


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_the_check_agrees_with_llvm_s_on_each_feature():
    def checker(name):
        return lambda k: k.word(features.has_features(k, frozenset({name})))

    checks = {name: checker(name) for name in features._FLAGS}
    found = [bool(ctypes.CFUNCTYPE(ctypes.c_int64)(address)()) for address in addresses_of(*checks.values())]
    assert found == [host_features()[name] for name in checks]


def test_a_table_of_launches_is_exported(tmp_path, monkeypatch):
    monkeypatch.setattr("hlow.backends.cpu.tuning.TABLE_LEAST_LAUNCHES", 1)
    hlow.export(hlow.lower(network, BATCH), tmp_path)
    np.testing.assert_allclose(floats(built(tmp_path)(BATCH)).reshape(512, 10), network(BATCH), atol=1e-5)
