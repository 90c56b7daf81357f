"""A seeded sample of what `python -m support.guarded` runs, and proof that it notices each kind of fault."""

import random
import signal

import numpy as np
import pytest
from support.fences import Fenced
from support.guarded import check_guarded, check_random_program, run_both_ways
from support.observing import observed
from support.pipeline import module_of, normalised, whole_numbers
from support.wild import wild_numbers, with_wild_indices
from support.workers import Isolated

import hlow
from hlow.backends.cpu.emitters import program as emitter
from hlow.buffers.thunks import Launch, Space
from hlow.interpreter import evaluate
from hlow.ir import Op
from hlow.ir.dtypes import S8, S32, S64, U8, U32, U64
from hlow.ir.trees import flatten

INDEXING = """
    x = f32[37,19] parameter(0)
    u = f32[COUNT,3] parameter(1)
    i = TYPE[COUNT,2] parameter(2)
    a = TYPE[] parameter(3)
    b = TYPE[] parameter(4)
    g = f32[COUNT,3] gather(x, i), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0,1},
        index_vector_dim=1, slice_sizes={1,3}
    s = f32[37,19] scatter(x, i, u), update_window_dims={1}, inserted_window_dims={0},
        scatter_dims_to_operand_dims={0,1}, index_vector_dim=1, to_apply=add
    d = f32[5,17] dynamic-slice(x, a, b), dynamic_slice_sizes={5,17}
    w = f32[37,19] dynamic-update-slice(x, d, b, a)
    ROOT t = tuple(g, s, d, w)
"""
# Its kernels read an argument and a constant, and pass on two slices of scratch that are alive together.
CHAIN = """
    less { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = pred[] compare(a, b), direction=LT }
    ENTRY e {
        x = f32[8] parameter(0)
        a = f32[8] sort(x), dimensions={0}, to_apply=less
        b = f32[8] sort(add(a, f32[8] constant({3, 1, 4, 1, 5, 9, 2, 6}))), dimensions={0}, to_apply=less
        ROOT y = f32[8] sort(multiply(a, b)), dimensions={0}, to_apply=less
    }"""


@pytest.mark.parametrize("seed", range(20))
def test_a_random_program_stays_within_its_buffers(seed):
    check_random_program(seed, longest=12)


@pytest.mark.parametrize("dtype", [S8, U8, S32, U32, S64, U64], ids=str)
def test_no_index_leaves_its_array(dtype):
    ends, others = wild_numbers(dtype)
    pairs = np.array([pair for n in [*ends, *others] for pair in ((n, 1), (1, n), (n, n))], dtype.numpy)
    entry = normalised(INDEXING.replace("TYPE", str(dtype)).replace("COUNT", str(len(pairs))))
    program, arrays = Fenced(entry), whole_numbers(entry.parameter_shapes[:2])
    for starts in pairs[::2]:
        arguments = [*arrays, pairs, *map(np.asarray, starts)]
        np.testing.assert_equal(run_both_ways(program, arguments), evaluate(entry, arguments))


@pytest.mark.parametrize("dtype", [S32, U32, S64, U64], ids=str)
def test_no_index_leaves_a_scatter_that_threads_share(dtype):
    entry = normalised(f"""
        y = scatter(f32[50,512] parameter(0), {dtype}[3001,1] parameter(1), f32[3001,512] parameter(2)),
        update_window_dims={{1}}, inserted_window_dims={{0}}, scatter_dims_to_operand_dims={{0}}, index_vector_dim=1,
        to_apply=add""")
    program, arguments = Fenced(entry, threads=8), whole_numbers(entry.parameter_shapes)
    ends, others = wild_numbers(dtype)
    arguments[1] = np.resize(np.array([*ends, *others, *range(52)], dtype.numpy), (3001, 1))
    np.testing.assert_equal(run_both_ways(program, arguments), flatten(evaluate(entry, arguments)))
    assert max(program.task_counts) > 2


def test_indices_are_made_wild():
    entry = with_wild_indices(normalised(INDEXING.replace("TYPE", "s32").replace("COUNT", "30")), random.Random(0))
    values = dict(observed(entry, whole_numbers(entry.parameter_shapes)))
    for node in (node for node in entry.nodes if node.op in (Op.GATHER, Op.SCATTER)):
        indices = node.operands[1]
        assert {indices.dtype.min, indices.dtype.max} <= set(values[indices].flat)


@pytest.mark.parametrize("verdict", ["constant(true)", "compare(a, b), direction=NE", "compare(a, b), direction=LE"])
def test_a_comparator_that_is_no_order_loses_no_element(verdict):
    module = module_of(f"""
        odd {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = pred[] {verdict} }}
        ENTRY e {{ ROOT y = f32[3,700] sort(f32[3,700] parameter(0)), dimensions={{1}}, to_apply=odd }}""")
    x = np.random.default_rng(0).choice(np.float32([np.nan, 1, 2, 3, -np.inf]), (3, 700))
    np.testing.assert_array_equal(np.sort(check_guarded(module, [x])[0]), np.sort(x))


def with_a_fault(space, beyond, writes):
    """Run CHAIN with one stray access, just before or after the first slice of some kind that a kernel gets."""
    thunk = emitter._ControlFlowEmitter.thunk

    def faulty(runner, launch):
        cost, slices = thunk(runner, launch), [*launch.inputs, *launch.outputs] if isinstance(launch, Launch) else []
        for each in [each for each in slices if each.space is space][:1]:
            place = runner.address(each).at({"end": each.nbytes, "start": -1, "neither": 0}[beyond])
            runner.k.do(f"store volatile i8 0, {place}" if writes else f"load volatile i8, {place}")
        return cost

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(emitter._ControlFlowEmitter, "thunk", faulty)
        run_both_ways(Fenced(normalised(CHAIN)), [np.arange(8, dtype=np.float32)])


def test_a_stray_access_beside_any_buffer_is_noticed():
    check, crash = Isolated(with_a_fault, method="fork"), ("crash", f"exit status {-signal.SIGSEGV}")
    assert check(Space.SCRATCH, "neither", False) is None
    for space in Space:
        assert check(space, "end", False) == check(space, "start", False) == crash
    assert check(Space.INPUT, "neither", True) == check(Space.CONSTANT, "neither", True) == crash


def test_a_result_that_is_left_unwritten_is_noticed(monkeypatch):
    monkeypatch.setattr(emitter._ControlFlowEmitter, "thunk", lambda runner, thunk: 0)
    with pytest.raises(AssertionError, match="unwritten memory"):
        check_guarded(hlow.parse("y = negate(f32[3] parameter(0))"), [np.zeros(3, np.float32)])
