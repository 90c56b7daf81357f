"""Kernels at the far ends of depth and length."""

import re

import numpy as np
from support.pipeline import check_on_cpu, cpu_code, module_of
from support.targets import for_each_target

import hlow


def test_a_long_chain_of_shuffles_keeps_its_indices_small():
    lines = ["x0 = f32[210] parameter(0)"]
    for i, (rows, columns) in enumerate([(6, 35), (10, 21), (14, 15)] * 8):
        lines.append(f"r{i} = f32[{rows},{columns}] reshape(x{i})  x{i + 1} = transpose(r{i}), dimensions={{1,0}}")
    check_on_cpu("\n".join(lines), [np.arange(210, dtype=np.float32)])


def test_a_long_chain_of_moves_does_not_overflow_the_stack():
    lines = [f"r{i} = reverse(x{i}), dimensions={{0}}  x{i + 1} = negate(r{i})" for i in range(700)]
    check_on_cpu("\n".join(["x0 = f32[100] parameter(0)", *lines]))


def test_a_long_window_is_summed_in_blocks():
    program = """
        x = f32[1001,1000] parameter(0)
        zero = f32[] constant(0)
        ROOT y = reduce-window(x, zero), window={size=1000x1000}, to_apply=add"""
    (sums,) = hlow.compile(module_of(program), device="cpu")(np.full((1001, 1000), 0.1, np.float32))
    np.testing.assert_allclose(sums, 1e5, rtol=1e-4)
    check_on_cpu(program.replace("1001", "72").replace("1000", "71"))


PIPELINE = """
    plus { a = f64[] parameter(0)  b = f64[] parameter(1)  ROOT r = add(a, b) }
    ENTRY main {
        w = f64[33] parameter(0)  zero = f64[] constant(0)
        rows = f64[128003,33] iota(), iota_dimension=0
        ws = f64[128003,33] broadcast(w), dimensions={1}
        sums = add(rows, ws)
        first = reduce(sums, zero), dimensions={1}, to_apply=plus
        firsts = f64[128003,33] broadcast(first), dimensions={0}
        scaled = multiply(ws, firsts)
        second = reduce(scaled, zero), dimensions={1}, to_apply=plus
        ROOT more = compare(second, first), direction=GT
    }"""


@for_each_target
def test_a_pipeline_reads_its_last_rows_only_in_its_last_tile(target):
    code = cpu_code(PIPELINE, target=target)
    assert code.plan.thunks[0].node.attrs["rows"] == 128003
    blocks = re.split(r"\n(?=\S+:\n)", code.text)
    tails = [block for block in blocks if re.search(r"i64 128000\n\S+ = load", block)]
    assert tails and not any(re.match(r"loop\d+\.end:", block) for block in tails)


def test_a_pipeline_with_a_short_last_tile():
    check_on_cpu(PIPELINE)
