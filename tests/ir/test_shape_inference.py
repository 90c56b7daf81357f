"""Each ill-typed instruction is refused, saying why."""

import re

import pytest

from hlow.errors import ShapeError
from hlow.frontends import parse

PRELUDE = """
sum { a = f32[] parameter(0) b = f32[] parameter(1) c = f32[] add(a, b) }
less { a = f32[] parameter(0) b = f32[] parameter(1) c = pred[] compare(a, b), direction=LT }
token { a = f32[] parameter(0) t = token[] after-all() }
nested { a = f32[] parameter(0) t = tuple(tuple(a)) }
same { a = f32[3] parameter(0) }
ENTRY main {
  m = f32[2,3] parameter(0)
  v = f32[3] parameter(1)
  s = f32[] parameter(2)
  i = s32[] parameter(3)
  k = s32[2,1] parameter(4)
  t = token[] after-all()
  w = f32[2,3,3] parameter(5)
  vast = f32[4294967296] parameter(6)
  pair = tuple(m, v)
"""
GATHER = "gather(m, k), collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1"
SCATTER = "scatter_dims_to_operand_dims={0}, inserted_window_dims={0}, index_vector_dim=1, to_apply=sum"
RAGGED = "lhs_contracting_dims={1}, rhs_contracting_dims={1}, lhs_ragged_dims={0}, rhs_group_dims={0}"
FAULTS = {
    "add(m, v)": "one shape",
    "add(m)": "expected 2 operands",
    "negate(pair)": "must be arrays",
    "and(m, m)": "expected pred or integer elements",
    "compare(m, m), direction=XX": "must be one of",
    "compare(m, m)": "direction is missing",
    "select(m, m, m)": "expected pred elements",
    "clamp(v, m, s)": "a bound must be",
    "complex(i, i)": "f32 or f64",
    "convert(m)": "shape must be given",
    "f64[2] bitcast-convert(m)": "must have size 2",
    "reduce-precision(m), exponent_bits=0, mantissa_bits=1": "at least 1",
    "f32[3,2] broadcast(v), dimensions={1}": "does not match axes",
    "f32[5] reshape(m)": "cannot be reshaped",
    "f32[5] bitcast(m)": "same memory",
    "s32[3] iota(), iota_dimension=1": "distinct axes",
    "slice(v), slice={[2:4]}": "does not lie in",
    "pad(v, s), padding=-2_-2": "negative size",
    "slice(v), slice={[0:1:9999999999999999999]}": "too large",
    "pad(v, i), padding=1_1": "padding value must be f32[]",
    "concatenate(m, v), dimensions={0}": "may differ only",
    "concatenate(), dimensions={0}": "at least 1 operand",
    "dynamic-slice(v, s), dynamic_slice_sizes={1}": "integer scalar start",
    "dynamic-update-slice(v, m, i)": "does not fit",
    GATHER + ", offset_dims={1}, slice_sizes={2,3}": "slice size 1",
    GATHER + ", offset_dims={2}, slice_sizes={1,3}": "offset_dims must name",
    "scatter(m, k, v), update_window_dims={0}, " + SCATTER: "one window for each index",
    "reduce(m, s), dimensions={0,0}, to_apply=sum": "distinct axes",
    "reduce(m, s), dimensions={0}, to_apply=less": "must return f32[]",
    "reduce-window(v, s), window={size=2 stride=0}, to_apply=sum": "must be positive",
    "select-and-scatter(v, v, s), window={size=2}, select=less, scatter=sum": "source must be f32[2]",
    "scan(v, s), dimensions={0}, num_carries=2, to_apply=sum": "at least one input",
    "sort(v), dimensions={0}, to_apply=sum": "must return pred[]",
    "topk(v), k=4": "k must be from 0",
    "batch-norm-training(m, v, v), epsilon=0.1, feature_index=0": "one number for each feature",
    "f32[3] dot(m, v), lhs_contracting_dims={0}, rhs_contracting_dims={0}": "must have the same sizes",
    "f32[2,3] convolution(m, m), dim_labels=bf_io->bf": "times the input features",
    "fft(v), fft_type=RFFT, fft_length={4}": "does not match fft_length",
    "cholesky(m)": "square matrices",
    "s32[] rng(i, i), distribution=rng_normal": "floating-point",
    "f32[3] rng-bit-generator(k), algorithm=rng_philox": "pair of the state",
    "get-tuple-element(pair), index=2": "has no element 2",
    "call(m), to_apply=same": "must take (f32[2,3])",
    "while(v), condition=same, body=same": "must return pred[]",
    "conditional(s, v), branch_computations={same}": "the choice must be",
    "conditional(i, v, v), branch_computations={same}": "one operand for each",
    "f32[3] infeed(t)": "pair of the data and a token",
    "outfeed(v, v)": "expected a token",
    "f32[4,4] all-gather(m), dimensions={0}": "may differ only",
    "f32[4] all-gather(v), dimensions={0}": "a whole number of f32[3]",
    "f32[0] reduce-scatter(v), dimensions={0}, to_apply=sum": "a whole number of f32[0]",
    "(f32[3], token[]) all-gather(v), dimensions={0}": "one result for each",
    "all-reduce(v), replica_groups={{9999999}}, to_apply=sum": "below 2^20",
    "map(v), to_apply=token": "must be an array, not token[]",
    "token[] bitcast(f32[0] broadcast(s))": "must be an array, not token[]",
    "scan(v), dimensions={0}, num_carries=0, to_apply=nested": "must be an array, not (f32[])",
    "scan(v, m), dimensions={0}, num_carries=0, to_apply=sum": "one size along axis 0",
    "switch(i, v), branch_computations={}": "at least one branch",
    "switch(i, v), branch_computations={same}": "must return (f32[3])",
    "get-dimension-size(vast), dimensions={0}": "cannot hold 4294967296",
    "topk(vast), k=1": "cannot hold 4294967295",
    "reduce-window(vast, s), window={size=1 stride=4294967296 lhs_dilate=4294967296}, to_apply=sum": "too large",
    f"pad(m, s), padding=-{2**30}_0_{2**30}x-{2**31}_0_{2**30}": "too large",
    "f32[3,3] ragged-dot(f32[3,3] broadcast(s), w, k), " + RAGGED: "group sizes must be s32[1]",
    "f32[2,3] ragged-dot(m, w, s32[3] broadcast(i)), " + RAGGED: "group axes of f32[2,3,3] must have sizes [3]",
    "f32[2,3] ragged-dot(m, w, i), " + RAGGED: "an array of group sizes",
    "f32[2,3] convolution(w, m), dim_labels=bf_io->bf": "must cover each axis",
    "f32[2,3] convolution(w, w), window={size=1}, dim_labels=b0f_0io->b0f": "spatial sizes",
    "f32[2,2] convolution(m, m), dim_labels=bf_oi->bf, batch_group_count=0": "must be positive",
    "f32[2,2] convolution(m, m), dim_labels=bf_oi->bf, batch_group_count=3": "must divide",
    "fft(f16[3] convert(v)), fft_type=RFFT, fft_length={3}": "32- or 64-bit",
    "fft(v), fft_type=RFFT, fft_length={}": "one to three",
    "triangular-solve(w, m)": "cannot solve",
    "s8[3] stochastic-convert(v, v)": "must be unsigned",
    "f6e2m3fn[3,5] bitcast-convert(v)": "divide evenly",
    "f32[3] dynamic-reshape(v)": "one s32[] size for each axis",
    "dynamic-update-slice(m, k, i, i)": "element type of",
    GATHER.replace("dim=1", "dim=3") + ", offset_dims={1}, slice_sizes={1,3}": "index_vector_dim must be",
    GATHER.replace("dim=1", "dim=0") + ", offset_dims={1}, slice_sizes={1,3}": "has 2 parts",
    "scatter(m, k), update_window_dims={1}, " + SCATTER: "an update for each array",
    "scatter(m, k, f32[2,4] broadcast(s)), update_window_dims={1}, " + SCATTER: "do not fit",
    "scatter(m, k, k), update_window_dims={1}, " + SCATTER: "element types of",
    "reduce(m), dimensions={0}, to_apply=sum": "an initial value for each",
    "reduce-window(v, s), window={size=0}, to_apply=sum": "must be positive",
    "select-and-scatter(v, v, s), window={size=1 rhs_dilate=2}, select=less, scatter=sum": "cannot be dilated",
    "all-reduce(v), to_apply=less": "must return f32[]",
    "all-reduce(v), replica_groups={{0},{0}}, to_apply=sum": "each device once",
    "f32[4] all-to-all(v), dimensions={0}": "the result is f32[3]",
    "collective-permute(v), source_target_pairs={{0}}": "pairs",
    'f32[3] custom-call(m), custom_call_target="f", output_to_operand_aliasing={{}: (0, {})}': "cannot share memory",
    'f32[3] custom-call(m), custom_call_target="f", operand_layout_constraints={f32[3]{0}}': "a layout for each",
}


@pytest.mark.parametrize(("instruction", "message"), FAULTS.items())
def test_fault(instruction, message):
    with pytest.raises(ShapeError, match=re.escape(message)) as caught:
        parse(f"{PRELUDE}  y = {instruction}\n}}")
    assert caught.value.span.line == PRELUDE.count("\n") + 1
