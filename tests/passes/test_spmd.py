"""The SPMD partitioner, on HLO. tests/jax/sharded_programs.py has the programs that JAX writes."""

import itertools
import random

import numpy as np
import pytest
from support import random_shardings
from support.random_programs import Program

import hlow
from hlow.frontends.shardings import constrained
from hlow.ir import Computation, Module, Partitioning, Shape, build
from hlow.ir.dtypes import S32
from hlow.passes.sharding.spmd.partitioner import partition
from hlow.tools.inspection.communication import communication_in

ADD = "to_apply={ a = f32[] parameter(0)  b = f32[] parameter(1)  c = add(a, b) }"
LESS = "to_apply={ a = f32[] parameter(0)  b = f32[] parameter(1)  c = compare(a, b), direction=LT }"
ROWS, COLUMNS, WHOLE = "sharding={devices=[4,1]<=[4]}", "sharding={devices=[1,4]<=[4]}", "sharding={replicated}"
X = f"x = f32[8,12] parameter(0), {ROWS}  zero = f32[] constant(0)"


def parsed(text):
    return hlow.parse(f"HloModule m, num_partitions=4\nENTRY main {{ {text} }}")


def moves_of(text):
    """The collectives of a program, once it is seen to agree with one device."""
    module, numbers = parsed(text), np.random.default_rng(0)
    arguments = [numbers.integers(0, 8, x.dims).astype(x.dtype.numpy) for x in module.entry.parameters]
    assert random_shardings.difference(Program(module, arguments), module) is None
    local = partition(module)
    return communication_in(local, local.partitioning)


@pytest.mark.parametrize(("device", "seeds"), [("interpreter", range(150)), ("cpu", range(150, 160))])
def test_random_programs_with_random_shardings_agree_with_one_device(device, seeds):
    for seed in seeds:
        assert random_shardings.difference(*random_shardings.case_of(seed), device) is None, seed


def test_any_sharding_becomes_any_other():
    for seed in range(120):
        choices = random.Random(seed)
        shape, mesh = Shape(S32, choices.choices([1, 4, 5, 6, 8, 12], k=3)), choices.choice(random_shardings.MESHES)
        first, second, third = (
            random_shardings.random_sharding(choices, mesh, shape, may_be_partial=i > 0) for i in range(3)
        )
        x = build.parameter(0, shape)
        entry = Computation("main", [x], constrained(constrained(constrained(x, first), second) + 0, third))
        module = Module("m", entry, partitioning=Partitioning(1, int(np.prod(mesh)), is_automatic=True))
        values = np.arange(shape.size, dtype=np.int32).reshape(shape.dims)
        assert random_shardings.difference(Program(module, [values]), module) is None, seed


TALL = f"tall = f32[400,12] parameter(1), {ROWS}"
WINDOW = "window={size=3x1 pad=1_1x0_0}"
LOOKUP = "offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1, slice_sizes={1,12}"
SCATTER = "update_window_dims={1}, inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=1"
DOT = "lhs_contracting_dims={0}, rhs_contracting_dims={0}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y = multiply(x, x)", []),
        ("y = reverse(x), dimensions={0,1}", [("collective-permute", 96)]),
        ("y = f32[4,2,12] reshape(x)", []),
        ("y = f32[2,4,12] reshape(x)", []),
        (f"y = f32[8,12] negate(x), {COLUMNS}", [("all-to-all", 72)]),
        (f"y = f32[8,12] negate(x), {WHOLE}", [("all-gather", 288)]),
        ("y = f32[8,12] negate(x), sharding={devices=[4,1]1,2,3,0}", [("collective-permute", 96)]),
        (f"y = reduce(x, zero), dimensions={{1}}, {ADD}", []),
        (f"y = reduce(x, zero), dimensions={{0}}, {ADD}", [("all-reduce", 72)]),
        (f"y = reduce(x, zero), dimensions={{0}}, {ADD}, sharding={{devices=[4]<=[4]}}", [("reduce-scatter", 36)]),
        (f"five = f32[] constant(5)  y = reduce(x, five), dimensions={{0,1}}, {ADD}", [("all-reduce", 6)]),
        (f"{TALL}  y = reduce-window(tall, zero), {WINDOW}, {ADD}", [("collective-permute", 48)] * 2),
        (
            f"y = slice(x), slice={{[0:7], [0:12]}}  z = reduce(y, zero), dimensions={{0}}, {ADD}",
            [("all-reduce", 72)],
        ),
        (f"{TALL}  i = s32[2] parameter(2)  y = gather(tall, i), {LOOKUP}", [("all-reduce", 144)]),
        (f"i = s32[3] parameter(1)  u = f32[3,12] parameter(2)  y = scatter(x, i, u), {SCATTER}, {ADD}", []),
        (f"w = f32[8,1] parameter(1), {ROWS}  y = f32[12,1] dot(x, w), {DOT}", [("all-reduce", 72)]),
    ],
)
def test_common_ops_move_only_what_they_must(text, expected):
    assert [(x.op, x.bytes) for x in moves_of(f"{X}  {text}")] == expected


def test_an_axis_with_no_rule_is_gathered_as_a_last_resort():
    (move,) = moves_of("x = f32[8] parameter(0), sharding={devices=[4]<=[4]}  y = sort(x), dimensions={0}, " + LESS)
    assert (move.op, move.reason) == ("all-gather", "last resort: sort cannot be split so")


def test_another_axis_takes_over_from_one_with_no_rule():
    text = f"x = f32[64,64] parameter(0), {ROWS}  y = sort(x), dimensions={{0}}, {LESS}, {ROWS}"
    assert [x.op for x in moves_of(text)] == ["all-to-all"] * 2


def test_a_narrow_sum_is_rounded_once():
    """Each shard's 257 would round to 256 in bf16."""
    text = f"x = bf16[8,1] parameter(0), {ROWS}  w = bf16[8,1] parameter(1), {ROWS}  y = bf16[1,1] dot(x, w), {DOT}"
    run = hlow.compile(parsed(text), replicas=4)
    dtype = run.inputs[0].dtype
    shards = [[np.array([[x], [1]], dtype), np.ones((2, 1), dtype)] for x in (256, 256, -256, -256)]
    assert [y.item() for (y,) in run.run_replicas(shards)] == [4] * 4


def test_a_lookup_keeps_the_sign_of_a_zero():
    run = hlow.compile(parsed(f"i = s32[1] parameter(0)  {TALL}  y = gather(tall, i), {LOOKUP}"), replicas=4)
    for (row,) in run.run_replicas([[np.int32([105]), np.full((100, 12), -0.0, np.float32)]] * 4):
        assert np.signbit(row).all()


def test_printing_keeps_the_shardings():
    for seed in range(20):
        _, module = random_shardings.case_of(seed)
        again = hlow.parse(str(module))
        if again.partitioning.is_automatic:  # unless every array is whole
            assert partition(again).partitioning == partition(module).partitioning, seed


def test_explain_lists_the_collectives():
    text = f'{X}  y = reduce(x, zero), dimensions={{0}}, {ADD}, metadata={{source_file="model.py" source_line=7}}'
    report = hlow.compile(parsed(text), replicas=4).explain()
    assert "all-reduce f32[12] 4 72 B model.py:7 partial sums" in " ".join(str(report).split())
    assert [x["bytes"] for x in report.data()["collectives"]] == [72]


OLDER_SHARD_MAP = """
module attributes {mhlo.num_partitions = 2 : i32} {
  func.func @main(%x: tensor<4xf32>) -> tensor<f32> {
    %0 = stablehlo.custom_call @Sharding(%x) {mhlo.sharding = "{devices=[2]1,0}"} : (tensor<4xf32>) -> tensor<4xf32>
    %1 = stablehlo.custom_call @SPMDFullToShardShape(%0) {mhlo.sharding = "{manual}"} : (tensor<4xf32>) -> tensor<2xf32>
    %2 = stablehlo.reverse %1, dims = [0] : tensor<2xf32>
    %3 = stablehlo.custom_call @SPMDShardToFullShape(%2) {mhlo.sharding = "{devices=[2]1,0}"}
      : (tensor<2xf32>) -> tensor<4xf32>
    %4 = stablehlo.slice %3 [0:1] : (tensor<4xf32>) -> tensor<1xf32>
    %5 = stablehlo.reshape %4 : (tensor<1xf32>) -> tensor<f32>
    return %5 : tensor<f32>
  }
}"""


@pytest.mark.parametrize("program", [OLDER_SHARD_MAP, str(hlow.parse(OLDER_SHARD_MAP))], ids=["stablehlo", "hlo"])
def test_shard_map_from_before_shardy_is_read(program):
    results = hlow.compile(program).run_replicas([[np.float32([3, 4])], [np.float32([1, 2])]])
    assert list(itertools.chain(*results)) == [2, 2]


@pytest.mark.parametrize(
    ("sharding", "message"),
    [
        ("{devices=[2,1]0,1}", "each of the program's 4 partitions once"),
        ("{devices=[4,1]0,1,2,2}", "each of the program's 4 partitions once"),
        ("{devices=[4]<=[4]}", "for an array of rank 1, not 2"),
        ("{{devices=[4,1]<=[4]}, {replicated}}", "a sharding for each of"),
    ],
)
def test_a_bad_sharding_is_named(sharding, message):
    with pytest.raises(hlow.HlowError, match=message):
        parsed(f"x = f32[8,12] parameter(0), sharding={sharding}")
