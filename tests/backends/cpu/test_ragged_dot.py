"""The grouped GEMM against the interpreter, on whole numbers, between pages that may not be touched."""

import numpy as np
import pytest
from support.fences import Fenced
from support.guarded import run_both_ways
from support.pipeline import module_of, normalised, whole_numbers

import hlow
from hlow.interpreter import evaluate

ROWS = "lhs_contracting_dims={1}, rhs_contracting_dims={1}, lhs_ragged_dims={0}, rhs_group_dims={0}"
DEPTH = "lhs_contracting_dims={0}, rhs_contracting_dims={0}, lhs_ragged_dims={0}"
BATCH = "lhs_batch_dims={0}, rhs_batch_dims={0}, "
CASES = {
    "rows": ("f32[300,40]", "f32[4,40,35]", "s32[4]", "f32[300,35]", ROWS),
    "few rows each": ("f64[9,530]", "f64[7,530,72]", "u8[7]", "f64[9,72]", ROWS),
    "narrow": ("f32[50,64]", "f32[3,64,2]", "s64[3]", "f32[50,2]", ROWS),
    "bytes": ("s8[50,33]", "s8[3,33,20]", "s32[3]", "s32[50,20]", ROWS),
    "transposed": (
        *("bf16[21,70]", "bf16[19,3,21]", "s32[3]", "f32[70,19]"),
        "lhs_contracting_dims={0}, rhs_contracting_dims={2}, lhs_ragged_dims={1}, rhs_group_dims={1}",
    ),
    "rows between axes": (
        *("f32[2,3,23,2,5]", "f32[2,4,5,16]", "s32[2,3,4]", "f32[2,3,23,2,16]"),
        BATCH + "lhs_contracting_dims={4}, rhs_contracting_dims={2}, lhs_ragged_dims={2}, rhs_group_dims={1}",
    ),
    "depth": ("f32[700,100]", "f32[700,24]", "s32[3]", "f32[3,100,24]", DEPTH),
    "depth of bytes": ("s8[64,5]", "s8[64,1]", "s32[3]", "s32[3,5,1]", DEPTH),
    "depth last": (
        *("bf16[2,7,64]", "bf16[2,19,64]", "s32[2,3]", "f32[3,2,7,19]"),
        BATCH + "lhs_contracting_dims={2}, rhs_contracting_dims={2}, lhs_ragged_dims={2}",
    ),
    "depth after an axis": (
        *("f32[3,20,9]", "f32[3,20,8]", "s32[4]", "f32[4,9,8]"),
        "lhs_contracting_dims={0,1}, rhs_contracting_dims={0,1}, lhs_ragged_dims={1}",
    ),
}


def text_of(x, y, sizes, result, axes):
    return f"d = {result} ragged-dot({x} parameter(0), {y} parameter(1), {sizes} parameter(2)), {axes}"


def group_sizes(shape, length):
    """Random ones that leave some over, then all in the last group, none at all, and too many."""
    count, rng = shape.dims[-1], np.random.default_rng(0)
    some = rng.multinomial(length - 2, rng.dirichlet(np.ones(count)), shape.dims[:-1])
    choices = some, np.eye(count)[-1] * length, 0, length // 2 + 1
    return [np.broadcast_to(sizes, shape.dims).astype(shape.dtype.numpy) for sizes in choices]


@pytest.mark.parametrize("name", CASES)
def test_each_group_is_multiplied(name):
    epilogue = "  ROOT y = add(d, d)" if len(name) % 2 else ""
    entry = normalised(text_of(*CASES[name]) + epilogue)
    (ragged,) = next(node.attrs["lhs_ragged_dims"] for node in entry.nodes if "lhs_ragged_dims" in node.attrs)
    program, (x, y) = Fenced(entry, threads=3), whole_numbers(entry.parameter_shapes[:2])
    if y.dtype.kind != "i":
        y.flat[-1] = np.nan  # which only its own group may see
    for sizes in group_sizes(entry.parameter_shapes[2], x.shape[ragged]):
        np.testing.assert_equal(run_both_ways(program, [x, y, sizes]), evaluate(entry, [x, y, sizes]))


@pytest.mark.parametrize("name", ["narrow", "depth of bytes"])
def test_no_size_leaves_the_arrays(name):
    entry = normalised(text_of(*CASES[name]))
    program, (x, y) = Fenced(entry), whole_numbers(entry.parameter_shapes[:2])
    dtype = entry.parameter_shapes[2].dtype
    got = run_both_ways(program, [x, y, np.array([dtype.min, dtype.max, dtype.max], dtype.numpy)])
    np.testing.assert_equal(got, evaluate(entry, [x, y, np.array([0, len(x), 0], dtype.numpy)]))


@pytest.mark.parametrize(("x", "y", "result"), [("c64", "c64", "c64"), ("s8", "s8", "f32"), ("bf16", "f32", "f32")])
def test_other_types(x, y, result):
    module = module_of(text_of(f"{x}[9,4]", f"{y}[2,4,3]", "s32[2]", f"{result}[9,3]", ROWS))
    arguments = [*whole_numbers(module.entry.parameter_shapes[:2]), np.int32([3, 5])]
    got, want = (hlow.compile(module, device=device)(*arguments) for device in ("cpu", "interpreter"))
    np.testing.assert_equal(got, want)


def test_jax_hands_over_one_op():
    jax = pytest.importorskip("jax")
    arrays = np.ones((8, 4), np.float32), np.ones((2, 4, 3), np.float32), np.int32([3, 5])
    assert "chlo.ragged_dot" in hlow.jit(jax.lax.ragged_dot, device="cpu").lower(*arrays).as_text(dialect="stablehlo")
    assert " ragged-dot(" in str(hlow.lower(jax.lax.ragged_dot, *arrays))
