"""Decompositions at the sizes and types where they have a case of their own, or are likeliest to lack one."""

import numpy as np
import pytest
from support.pipeline import module_of, whole_numbers

import hlow
from hlow.backends.gpu.passes.expanders import GPU_EXPANDERS
from hlow.ir import Op
from hlow.passes.expanders import expand

SOLVE = "triangular-solve(a, b), left_side=true, lower=true"
SCAN = "step {{ x = s32[] parameter(0)  c = s32[] parameter(1)  s = {}(x, c)  r = tuple(s, s) }}"
SCAN += " ENTRY e {{ x = s32[{}] parameter(0)  c = s32[] parameter(1)"
SCAN += " y = scan(x, c), dimensions={{0}}, num_carries=1, is_reverse={}, to_apply=step }}"
RAGGED = (
    "x = f32[5,3] parameter(0)  w = f32[0,3,2] parameter(1)  g = s32[0] parameter(2)  y = f32[5,2] ragged-dot(x, w, g),"
    " lhs_contracting_dims={1}, rhs_contracting_dims={1}, lhs_ragged_dims={0}, rhs_group_dims={0}"
)
PROGRAMS = [
    "a = f32[0,0] parameter(0)  y = cholesky(a), lower=true",
    "a = f32[0,3,3] parameter(0)  y = cholesky(a), lower=true",
    f"a = f32[0,0] parameter(0)  b = f32[0,2] parameter(1)  y = {SOLVE}",
    f"a = f32[2,2] parameter(0)  b = f32[2,0] parameter(1)  y = {SOLVE}",
    "x = c64[0,4] parameter(0)  y = fft(x), fft_type=FFT, fft_length={4}",
    "x = f32[3,1] parameter(0)  y = fft(x), fft_type=RFFT, fft_length={1}",
    "x = f32[3,2] parameter(0)  y = fft(x), fft_type=RFFT, fft_length={2}",
    "x = c64[3,1] parameter(0)  y = fft(x), fft_type=IRFFT, fft_length={1}",
    "x = c64[3,2] parameter(0)  y = fft(x), fft_type=IRFFT, fft_length={2}",
    "x = f32[0] parameter(0)  z = f32[0] map(x, x), dimensions={0}, to_apply=add",
    "x = u8[0,4] parameter(0)  y = f32[0] bitcast-convert(x)",
    "x = c64[0] parameter(0)  y = u16[0,4] bitcast-convert(x)",
    "x = f32[0,2] parameter(0)  s = f32[2] parameter(1) y = batch-norm-training(x, s, s), epsilon=0.1, feature_index=1",
    RAGGED,
    "x = bf16[2,3] parameter(0)  w = f16[3] parameter(1)"
    " y = bf16[2] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}",
    *(SCAN.format(op, n, back) for op in ("add", "subtract") for n, back in [(0, "false"), (1, "true"), (5, "true")]),
]


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_results_are_the_interpreter_s(program, device):
    module = module_of(program)
    arguments = whole_numbers(module.entry.parameter_shapes)
    results = (hlow.compile(module, each)(*arguments) for each in (device, "interpreter"))
    for got, wanted in zip(*results, strict=True):
        np.testing.assert_array_equal(np.asarray(got), wanted, strict=True)


@pytest.mark.parametrize("length", [2**27 + 29, 2**29, 2**47 - 115])
def test_a_transform_whose_tables_would_fill_memory_is_refused(length):
    with pytest.raises(hlow.UnsupportedError, match=f"has length {length}; the limit"):
        hlow.compile(f"y = fft(c64[{length}] parameter(0)), fft_type=FFT, fft_length={{{length}}}", "cpu")


@pytest.mark.parametrize(("rows", "index"), [(1000, "s32"), (2**30 + 5, "s64"), (2**32 + 1, "s64")])
def test_a_long_ragged_axis_is_counted_in_64_bits(rows, index):
    module = module_of(RAGGED.replace("[5,", f"[{rows},").replace("[0", "[3"))
    starts = [
        node.operands[2].dtype.text
        for computation in expand(module.entry, GPU_EXPANDERS).call_graph()
        for node in computation.nodes
        if node.op is Op.DYNAMIC_UPDATE_SLICE
    ]
    assert starts == [index]


@pytest.mark.parametrize("device", ["interpreter", "cpu"])
def test_a_bitcast_between_widths_keeps_the_bytes_in_memory_order(device):
    stored = np.arange(24, dtype=np.uint8)
    by_columns = stored.view("<i4").reshape(3, 2).T
    (wide,) = hlow.compile("y = s32[2,3]{0,1} bitcast(u8[3,8] parameter(0))", device)(stored.reshape(3, 8))
    (narrow,) = hlow.compile("y = u8[4,6] bitcast(s32[2,3]{0,1} parameter(0))", device)(by_columns)
    assert wide.tolist() == by_columns.tolist() and narrow.ravel().tolist() == stored.tolist()
