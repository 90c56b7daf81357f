"""The kernels as real GPUs get them: what their PTX says, that ptxas takes it, and that they compile for AMD."""

import functools
import importlib.metadata
import re
import subprocess
import sys

import numpy as np
import pytest
from jax import lax
from support.gpu_programs import CASES, Case, code_for

import hlow
from hlow.backends.gpu.cuda.graphs import SETTERS_TEXT
from hlow.backends.gpu.targets import GFX942, SM_80, SM_90
from hlow.llvm.machine_code import emit_assembly


def ptx_of(case, gpu=SM_80):
    return _assembly(case.text, case.target(gpu), **case.options)


@functools.cache
def _assembly(text, gpu, **options):
    return emit_assembly(code_for(text, gpu, **options).text, gpu)


@pytest.fixture
def assemble(tmp_path):
    """Runs ptxas, and gives its report."""
    if sys.platform != "linux":
        pytest.skip("ptxas is installed only on Linux")
    files = importlib.metadata.files("nvidia-cuda-nvcc")
    ptxas = next(file.locate() for file in files if file.name == "ptxas")

    def run(ptx, gpu):
        (tmp_path / "kernels.ptx").write_text(ptx)
        command = [ptxas, "-v", f"-arch={gpu.processor}", "kernels.ptx", "-o", "kernels.cubin"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stderr

    return run


@pytest.mark.parametrize("name", CASES)
def test_ptxas_assembles_every_kernel_with_no_spills(name, assemble):
    ptx = ptx_of(CASES[name])
    spills = re.findall(
        r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", assemble(ptx, SM_80)
    )
    assert spills == [("0", "0", "0")] * ptx.count(".entry")
    assert ptx.count(".reqntid") == ptx.count(".entry") > 0


@pytest.mark.parametrize("gpu", [SM_80, SM_90], ids=lambda gpu: gpu.processor)
def test_ptxas_assembles_the_kernels_that_steer_a_graph(gpu, assemble):
    ptx = emit_assembly(SETTERS_TEXT, gpu)
    assert ".extern .func cudaGraphSetConditional" in ptx and assemble(ptx, gpu).count("Compiling entry") == 4


def test_a_persistent_kernel_is_assembled_and_compiled(assemble):
    def trip(state):
        i, x = state
        return i + 1, lax.cond(x.sum() > 9, lambda: x.at[i].set(0), lambda: x[::-1] + 1)

    text = str(hlow.lower(lambda x: lax.while_loop(lambda state: state[0] < 50, trip, (0, x)), np.zeros(99, "f4")))
    assert "persistent_loop" in assemble(_assembly(text, SM_80), SM_80)
    assert "persistent_loop" in _assembly(text, GFX942)
    (parameters,) = re.findall(r"@persistent_loop_\d+\((.*)\) nounwind", code_for(text).text)
    assert all(("noalias" in x) == ("readonly" in x) for x in parameters.split(",")), "threads exchange the others"


@pytest.mark.parametrize("name", CASES)
def test_every_kernel_compiles_for_gfx942_with_no_spills(name):
    assembly = ptx_of(CASES[name], GFX942)
    assert set(re.findall(r"\.vgpr_spill_count: +(\d+)", assembly)) == {"0"}
    assert set(re.findall(r"\.wavefront_size: +(\d+)", assembly)) == {"64"}


@pytest.mark.parametrize(
    ("name", "present", "absent"),
    [
        (
            "loop",
            [r"ld\.global\.nc\.v4\.b32", r"st\.global\.v4\.b32", r"\.ptr \.global \.align 16"],
            [r"\.global\S*[^4]\.b32"],
        ),
        ("loop of bytes", [r"ld\.global\.nc\.v4\.b32", r"st\.global\.v4\.b32"], [r"\.global\S*\.b8"]),
        ("loop by rows", [r"\.reqntid 192", r"ld\.global\.nc\.v4\.b32"], [r"mul\.hi|rem\.|div\."]),
        ("rows", [r"shfl\.sync\.down", r"ld\.global\.nc\.v4\.b32", r"st\.shared", r"bar\.sync"], [r"atom\."]),
        ("rows that share a warp", [r"shfl\.sync\.down"], [r"\.shared", r"bar\.sync"]),
        ("rows with atomics", [r"atom\.\S*add\.u32"], [r"\.cas\."]),
        ("columns", [rf"\.shared .*\[{4 * 32 * 33 * 4}\]", r"shfl\.sync\.down", r"ld\.global\.nc\.v4"], []),
        ("group", [r"%ctaid\.y"], []),
        ("softmax", [r"\.shared", r"shfl\.sync\.down", r"div\.rn\.f32"], [r"\.approx|\.ftz"]),
        ("transpose", [rf"\.shared .*\[{32 * 33 * 4}\]", r"bar\.sync"], []),
        ("transpose of bytes", [r"ld\.global\.nc\.b32", r"st\.global\.b32"], [r"\.global\S*\.b8"]),
        ("slices", [r"ld\.global\.nc\.v4\.b32", r"st\.global\.v4\.b32"], []),
        ("scatter-add", [r"atom\.\S*add\.f32"], []),
        ("scatter-add of f16", [r"atom\.\S*add\.noftz\.f16"], [r"\.cas\."]),
        ("scatter-add of s4", [r"atom\.\S*cas\.b32"], []),
        ("deterministic scatter", [r"atom\.\S*shared\.add\.u32"], [r"atom\.\S*global"]),
        ("sort of long keys", [r"vote\.sync\.ballot", r"bar\.warp\.sync"], []),
        ("loop of odd size", [r"ld\.global\.nc\.v4\.b32", r"st\.global\.v4\.b32"], []),
        ("loop over short rows", [r"ld\.global\.nc\.v4\.b32", r"st\.global\.b32"], [r"st\.global\.v"]),
        ("select-and-scatter along features", [r"ld\.global\.nc\.v4\.b32", r"st\.global\.v4\.b32"], []),
        ("scan", [r"shfl\.sync\.up", r"st\.global\.v4\.b32"], []),
        ("dot", [r"ld\.shared\.v4\.b32", r"fma\.rn\.f32"], []),
    ],
)
def test_the_ptx_shows_the_algorithm(name, present, absent):
    ptx = ptx_of(CASES[name])
    assert [pattern for pattern in present if not re.search(pattern, ptx)] == []
    assert [pattern for pattern in absent if re.search(pattern, ptx)] == []


@pytest.mark.parametrize(
    ("gpu", "instruction"), [(SM_80, "cas.b32"), (SM_90, "add.noftz.bf16")], ids=["sm_80", "sm_90"]
)
def test_bf16_is_added_by_one_atomic_where_there_is_one(gpu, instruction, assemble):
    ptx = ptx_of(Case(CASES["scatter-add of f16"].body.replace("f16", "bf16"), set()), gpu)
    assert instruction in ptx
    assemble(ptx, gpu)


def test_amd_kernels_shuffle_and_share():
    assembly = ptx_of(CASES["rows"], GFX942)
    assert all(word in assembly for word in ("ds_bpermute_b32", "s_barrier", "global_load_dwordx4"))


def test_a_buffer_that_is_updated_is_passed_once_and_is_not_invariant():
    case = Case("x = f32[4096] parameter(0); ROOT y = f32[4096] multiply(x, x)", set())
    text = code_for(case.text, donated=[0]).text
    assert text.count("noalias") == 1 and "invariant" not in text


def test_only_an_array_too_large_for_32_bits_is_indexed_with_64(assemble):
    small, large = (Case(f"ROOT y = s8[{n},1000] iota(), iota_dimension=0", set()) for n in (1000, 5_000_000))
    assert not re.search(r"= (add|mul) i64", code_for(small.text).text)
    assert not re.search(r"= (add|mul) i32", code_for(large.text).text)
    assemble(ptx_of(large), SM_80)


def test_a_product_with_two_uses_is_not_fused_into_an_add():
    body = """x = f32[64] parameter(0); y = f32[64] parameter(1); p = f32[64] multiply(x, y); s = f32[64] add(p, y)
        ROOT r = (f32[64], f32[64]) tuple(p, s)"""
    ptx = ptx_of(Case(body, set()))
    assert "mul.rn.f32" in ptx and "add.rn.f32" in ptx and "fma" not in ptx  # ptxas may fuse only what has no `.rn`


@pytest.mark.parametrize("dtype", ["f32", "f64", "bf16"])
def test_every_math_function_compiles_for_every_gpu(dtype, assemble):
    unary = "exponential exponential-minus-one log log-plus-one logistic sine cosine tan tanh erf sqrt rsqrt cbrt"
    unary += " floor ceil round-nearest-afz round-nearest-even sign abs"
    calls = [f"{op}(x)" for op in unary.split()] + [f"{op}(x, y)" for op in ("power", "atan2", "remainder", "maximum")]
    lines = [
        f"v{i} = {dtype}[{i + 1},64] {call.replace('(x', f'(x{i}').replace('y)', f'y{i})')}"
        for i, call in enumerate(calls)
    ]
    inputs = [
        f"{name}{i} = {dtype}[{i + 1},64] parameter({2 * i + j})"
        for i in range(len(calls))
        for j, name in enumerate("xy")
    ]
    types, names = zip(*[(f"{dtype}[{i + 1},64]", f"v{i}") for i in range(len(calls))])
    case = Case("; ".join([*inputs, *lines, f"ROOT r = ({', '.join(types)}) tuple({', '.join(names)})"]), set())
    ptx = ptx_of(case, SM_90)
    assert ".extern" not in ptx
    assert set(re.findall(r"(\d+) bytes spill", assemble(ptx, SM_90))) == {"0"}
    assert "@gotpcrel" not in ptx_of(case, GFX942)  # as a call to a library would be
