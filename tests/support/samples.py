"""Small programs in both languages, with every op between them, to seed the parsers' fuzzer."""

import re
import runpy
from pathlib import Path

from support.texts import function, tensor

_COMPUTATIONS = {
    "sum": "a = f32[] parameter(0)\nb = f32[] parameter(1)\nr = f32[] add(a, b)",
    "less": "a = f32[] parameter(0)\nb = f32[] parameter(1)\nr = pred[] compare(a, b), direction=LT",
    "step": "a = f32[] parameter(0)\nb = f32[] parameter(1)\nr = f32[] add(a, b)\nt = tuple(r, r)",
    "twice": "a = f32[3] parameter(0)\nr = f32[3] add(a, a)",
    "boxed": "a = f32[3] parameter(0)\nr = (f32[3]) tuple(a)",
    "never": "a = f32[3] parameter(0)\nr = pred[] constant(false)",
}
_PARAMETERS = {
    "s": "f32[]",
    "i": "s32[]",
    "v": "f32[3]",
    "k": "s32[3]",
    "u": "u32[3]",
    "p": "pred[3]",
    "z": "c64[3]",
    "d": "f32[<=3]",
    "m": "f32[2,3]",
    "q": "f32[3,3]",
    "w": "f32[2,3,3]",
    "g": "s32[2]",
    "e": "u64[2]",
    "t": "token[]",
}
_INDEXED = "index_vector_dim=1"
_INSTRUCTIONS = f"""
    clamp(s, multiply(v, v), s)
    select(p, tanh(v), power(v, v))
    shift-left(popcnt(k), divide(k, k))
    compare(v, v), direction=LT, type=TOTALORDER
    complex(abs(z), imag(log(z)))
    f16[3] convert(v)
    s8[3] stochastic-convert(v, u)
    u8[3,4] bitcast-convert(v)
    reduce-precision(v), exponent_bits=5, mantissa_bits=2
    map(v, v), dimensions={{0}}, to_apply=sum
    s32[2,3] iota(), iota_dimension=1
    f32[2,3,4] broadcast(m), dimensions={{0,1}}
    f32[3,2] reshape(m)
    f32[3,2]{{0,1}} bitcast(m)
    transpose(w), dimensions={{2,0,1}}
    reverse(m), dimensions={{1}}
    slice(m), slice={{[0:2], [1:3:2]}}
    pad(m, s), padding=0_1_0x-1_2_1
    concatenate(m, q, m), dimensions={{0}}
    dynamic-slice(m, i, i), dynamic_slice_sizes={{1,2}}
    dynamic-update-slice(q, m, i, i)
    gather(q, g), offset_dims={{1}}, collapsed_slice_dims={{0}}, start_index_map={{0}}, {_INDEXED}, slice_sizes={{1,3}}
    scatter(q, g, m), update_window_dims={{1}}, inserted_window_dims={{0}}, scatter_dims_to_operand_dims={{0}}, \
{_INDEXED}, unique_indices=false, to_apply=sum
    get-dimension-size(d), dimensions={{0}}
    set-dimension-size(m, s32[] constant(1)), dimensions={{1}}
    f32[<=3,1] dynamic-reshape(v, s32[] constant(2), s32[] constant(1))
    reduce(d, s), dimensions={{0}}, to_apply=sum
    concatenate(d, negate(d)), dimensions={{0}}
    reduce(w, s), dimensions={{0,2}}, to_apply=sum
    reduce-window(m, s), window={{size=1x2 stride=1x2 pad=0_0x1_1 lhs_dilate=1x2 rhs_dilate=1x2}}, to_apply=sum
    select-and-scatter(v, v, s), window={{size=2 stride=1 pad=0_1}}, select=less, scatter=sum
    scan(v, s), dimensions={{0}}, num_carries=1, is_reverse=true, to_apply=step
    cumulative(m, s), dimensions={{1}}, to_apply=sum
    sort(m), dimensions={{1}}, is_stable=true, to_apply=less
    topk(m), k=2, largest=false
    batch-norm-inference(m, v, v, v, v), epsilon=0.1, feature_index=1
    batch-norm-training(m, v, v), epsilon=0.1, feature_index=1
    batch-norm-grad(m, v, v, v, m), epsilon=0.1, feature_index=1
    f32[2,3] dot(w, m), lhs_batch_dims={{0}}, lhs_contracting_dims={{2}}, rhs_batch_dims={{0}}, \
rhs_contracting_dims={{1}}
    f32[3,3] ragged-dot(q, w, g), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}, lhs_ragged_dims={{0}}, \
rhs_group_dims={{0}}
    f32[2,2,3] convolution(w, w), window={{size=2 stride=2 pad=1_1 lhs_dilate=1 rhs_dilate=1}}, \
dim_labels=b0f_0io->b0f, feature_group_count=1, batch_group_count=1
    fft(m), fft_type=RFFT, fft_length={{3}}
    cholesky(w), lower=true
    triangular-solve(q, m), left_side=false, lower=true, transpose_a=ADJOINT
    f32[3] rng(s, s), distribution=rng_normal
    (u64[2], u32[3]) rng-bit-generator(e), algorithm=rng_three_fry
    rng-get-and-update-state(), delta=3
    get-tuple-element(opt-barrier(tuple(copy(v), m))), index=1
    call(v), to_apply=twice
    fusion(v), kind=kLoop, calls=twice
    while(v), condition=never, body=twice
    conditional(i, v, v), branch_computations={{twice, twice}}
    loop(v), condition=never, body=boxed
    switch(i, v), branch_computations={{boxed, boxed}}
    add-dependency(v, after-all(t))
    (f32[3], token[]) infeed(t)
    outfeed(v, t)
    (f32[2,2], s32[2,2]) custom-call(m), custom_call_target="TopK"
    add(replica-id(), partition-id())
    all-reduce(v), replica_groups=mesh['a'=1] {{'a'}}, to_apply=sum
    f32[3] all-gather(v), replica_groups=[1,1]<=[1], dimensions={{0}}
    f32[3] reduce-scatter(v), replica_groups={{{{0}}}}, dimensions={{0}}, to_apply=sum
    f32[3] all-to-all(v), dimensions={{0}}
    collective-broadcast(v), replica_groups={{{{0}}}}
    collective-permute(v), source_target_pairs={{{{0,0}}}}
"""


def samples():
    tests = Path(__file__).parents[1] / "frontends"
    hlo, stablehlo = (runpy.run_path(str(tests / f"test_{name}.py")) for name in ("hlo", "stablehlo"))
    texts = [_around(line.strip()) for line in _INSTRUCTIONS.strip().splitlines()]
    texts += [f"{hlo['PRELUDE']}{body}\n}}" for body, _ in hlo["CASES"].values()]
    return texts + [function(body, *xs, result=tensor(y)) for body, xs, y in stablehlo["CASES"].values()]


def _around(instruction):
    """A module with just what the instruction uses."""
    words = set(re.findall(r"\w++(?![=:])", instruction))
    computations = [f"{name} {{\n{body}\n}}\n" for name, body in _COMPUTATIONS.items() if name in words]
    used = [name for name in _PARAMETERS if name in words]
    parameters = [f"{name} = {_PARAMETERS[name]} parameter({i})\n" for i, name in enumerate(used)]
    return "".join([*computations, "ENTRY main {\n", *parameters, f"y = {instruction}\n}}\n"])
