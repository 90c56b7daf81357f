"""Programs that a partitioner easily gets wrong, and that random ones seldom are."""

import itertools

import numpy as np
import pytest
from support import random_shardings
from support.random_programs import Program

import hlow
from hlow.ir import Op
from hlow.passes.sharding.spmd.partitioner import partition

ROWS = "sharding={devices=[4,1]<=[4]}"


def checked(text, *arguments, partitions=4):
    """The instructions of a partition, once the program is seen to agree with one device."""
    module = hlow.parse(f"HloModule m, num_partitions={partitions}\nENTRY main {{ {text} }}")
    assert random_shardings.difference(Program(module, list(arguments)), module) is None
    return partition(module).entry.nodes


@pytest.mark.parametrize(
    ("dtype", "combined", "initial", "stays_split"),
    [
        ("s32", "add(add(a, b), multiply(a, b))", "constant(0)", True),
        ("s32", "add(add(a, b), multiply(a, b))", "constant(5)", False),
        ("s32", "add(add(a, b), multiply(a, b))", "parameter(1)", False),
        ("s32", "multiply(a, b)", "parameter(1)", True),
        ("c64", "multiply(a, b)", "constant((1, 0))", True),
        ("c64", "multiply(a, b)", "constant((2, 0))", False),
    ],
)
def test_an_initial_value_counts_once(dtype, combined, initial, stays_split):
    reducer = f"{{ a = {dtype}[] parameter(0)  b = {dtype}[] parameter(1)  c = {combined} }}"
    text = f"""x = {dtype}[7,1] parameter(0), {ROWS}  first = {dtype}[] {initial}
        y = reduce(x, first), dimensions={{0}}, to_apply={reducer}"""
    x = np.arange(1, 8, dtype=hlow.ir.DType[dtype.upper()].numpy)[:, None]
    nodes = checked(text, x, *[np.int32(3)] * initial.count("parameter"))
    assert any(node.op is Op.ALL_REDUCE for node in nodes) == stays_split


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations([(2, 9), (9, 2), (3, 6), (6, 3)], 2)))
def test_a_reshape_on_six_devices(old, new):
    for before, after in itertools.product(["[2,3]<=[6]", "[3,1,2]<=[6] last_tile_dim_replicate"], repeat=2):
        text = f"""x = s32{list(old)} parameter(0), sharding={{devices={before}}}
            y = s32{list(new)} reshape(x), sharding={{devices={after}}}"""
        checked(text, np.arange(18, dtype=np.int32).reshape(old), partitions=6)


@pytest.mark.parametrize("padding", ["63_0", "0_63"])
def test_a_running_total_keeps_the_form_that_takes_linear_time(padding):
    add = "{ a = s32[] parameter(0)  b = s32[] parameter(1)  c = add(a, b) }"
    text = f"""x = s32[64,1] parameter(0), {ROWS}
        y = reduce-window(x, s32[] constant(0)), window={{size=64x1 pad={padding}x0_0}}, to_apply={add}, {ROWS}"""
    nodes = checked(text, np.arange(64, dtype=np.int32)[:, None])
    assert [node.operands[0].dims for node in nodes if node.op is Op.REDUCE_WINDOW] == [(64, 1)]


DRAWS = """
module attributes {mhlo.num_partitions = 4 : i32} {
  sdy.mesh @mesh = <["x"=2, "y"=2]>
  func.func @main() -> tensor<4xf32> {
    %0 = sdy.manual_computation() in_shardings=[] out_shardings=[<@mesh, [{}]>] manual_axes={AXES} () {
      %1 = func.call @draw() : () -> tensor<4xf32>
      sdy.return %1 : tensor<4xf32>
    } : () -> tensor<4xf32>
    return %0 : tensor<4xf32>
  }
  func.func private @draw() -> tensor<4xf32> {
    %a = stablehlo.constant dense<0.0> : tensor<f32>
    %b = stablehlo.constant dense<1.0> : tensor<f32>
    %n = stablehlo.constant dense<4> : tensor<1xi64>
    %0 = stablehlo.rng %a, %b, %n, distribution = UNIFORM : (tensor<f32>, tensor<f32>, tensor<1xi64>) -> tensor<4xf32>
    return %0 : tensor<4xf32>
  }
}"""


@pytest.mark.parametrize(
    ("manual", "first_alike"),
    [("", [0, 0, 0, 0]), ('"x"', [0, 0, 2, 2]), ('"y"', [0, 1, 0, 1]), ('"x", "y"', [0, 1, 2, 3])],
)
def test_random_numbers_differ_only_along_manual_axes(manual, first_alike):
    drawn = [y.tolist() for (y,) in hlow.compile(DRAWS.replace("AXES", manual)).run_replicas([[]] * 4)]
    assert list(map(drawn.index, drawn)) == first_alike


def test_random_numbers_differ_in_a_shard_map_from_before_shardy():
    text = """HloModule m, num_partitions=2
    draw { r = f32[4] rng(f32[] constant(0), f32[] constant(1)), distribution=rng_uniform }
    body { x = f32[4] parameter(0)  r = f32[4] call(), to_apply=draw  y = add(x, r) }
    ENTRY main {
      x = f32[8] parameter(0), sharding={devices=[2]<=[2]}
      part = f32[4] custom-call(x), custom_call_target="SPMDFullToShardShape", sharding={manual}
      y = f32[4] call(part), to_apply=body
      z = f32[8] custom-call(y), custom_call_target="SPMDShardToFullShape", sharding={devices=[2]<=[2]}
    }"""
    (first,), (second,) = hlow.compile(text).run_replicas([[np.zeros(4, np.float32)]] * 2)
    assert first.tolist() != second.tolist()
