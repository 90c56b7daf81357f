"""Scaled-down forms of what benchmarks/large_programs.py runs. Work is counted in lines of Python, and never timed."""

import contextlib
import inspect
import re
import sys
from collections import Counter

import numpy as np
import pytest
from support import huge_arrays
from support import large_programs as programs
from support.gpu_programs import code_for
from support.pipeline import check_on_cpu, cpu_code, normalised

import hlow
from hlow.ir import DType
from hlow.ir.limits import MAX_NESTING
from hlow.llvm.builder import Kernel

SMALL, GROWTH = 100, 4
FRAMES = 800  # of Python's usual 1,000; the rest are the caller's


@contextlib.contextmanager
def frames_limited(count):
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + count)
    try:
        yield
    finally:
        sys.setrecursionlimit(usual)


def text_for_cpu(module):
    return cpu_code(module).text


def lines_run(module):
    """How often each line runs in the passes and the planner."""
    counts = Counter()

    def count(frame, event, _):
        counts[frame.f_code.co_qualname, frame.f_lineno] += 1
        return count

    def enter(frame, event, _):
        return count if frame.f_globals["__name__"].startswith(("hlow.passes", "hlow.buffers")) else None

    outer = sys.gettrace()
    sys.settrace(enter)
    try:
        text_for_cpu(module)
    finally:
        sys.settrace(outer)
    return counts


@pytest.mark.parametrize("name", ["mixed", "tape", "checkpoints", "large_diamonds", "kept_updates", "loop_state"])
def test_no_line_runs_a_quadratic_number_of_times(name):
    small, large = (lines_run(getattr(programs, name)(size)) for size in (SMALL, GROWTH * SMALL))
    often = {line: count for line, count in large.items() if count > GROWTH * SMALL}
    assert sum(large.values()) > 100 * SMALL
    assert {line: (small[line], count) for line, count in often.items() if count > 2.2 * GROWTH * small[line]} == {}


@pytest.mark.parametrize("make", [*programs.LONG, *programs.DIAMONDS, *programs.WIDE])
def test_a_large_program_survives_printing_and_gives_the_right_results(make):
    with frames_limited(380):
        module = hlow.parse(str(make(100 if make in programs.WIDE else 400)))
        check_on_cpu(module, programs.arguments_for(module))


@pytest.mark.parametrize("make", programs.DIAMONDS)
def test_diamonds_are_not_multiplied_out(make):
    assert text_for_cpu(make(200)).count("\n") < 100 * 200


@pytest.mark.parametrize(
    "make, size", [(programs.loops, 200), (programs.loop_state, 200), (programs.many_branches, 80)]
)
def test_no_function_grows_with_the_program(make, size, monkeypatch):
    """LLVM's time is quadratic in a function's length."""
    monkeypatch.setattr("hlow.backends.cpu.tuning.MOST_FUNCTION_WEIGHT", 40)
    module = make(size)
    lengths = [x.count("\n") for x in text_for_cpu(module).split("\ndefine ") if "@kernel" not in x.partition("\n")[0]]
    assert max(lengths) < 400 < sum(lengths) / 2
    check_on_cpu(module, programs.arguments_for(module))


def test_branches_do_not_each_take_every_other_branch_s_arrays():
    computations = normalised(programs.branches_with_own_arrays(400)).call_graph()
    assert sum(len(each.parameters) for each in computations) < 400 * 40


def test_a_switch_by_halves_takes_the_right_branch():
    module = programs.branches_with_own_arrays(7 * 4)
    run, arrays = hlow.compile(module), [np.full(3, 10 * n, np.int32) for n in range(28)]
    for choice, branch in [(0, 0), (1, 7), (2, 14), (3, 21), (4, 27), (-1, 27), (-(2**31), 27)]:
        assert run(np.int32(choice), *arrays)[0][0] == 10 * branch + branch % 5


@pytest.mark.parametrize("make", programs.NESTED)
@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
def test_the_deepest_nesting_runs(make, device):
    with frames_limited(FRAMES):
        module = hlow.parse(str(make(MAX_NESTING - 1)))
        arguments = programs.arguments_for(module)
        got, wanted = (hlow.compile(module, each)(*arguments) for each in (device, "interpreter"))
    np.testing.assert_equal(list(map(np.asarray, got)), list(wanted))


@pytest.mark.parametrize("name", [name for name in huge_arrays.CASES if re.search("dynamic slice|gather", name)])
def test_elements_beyond_two_to_the_31_are_found(name):
    """These read few elements, so only the pages that hold those need exist."""
    case, x = huge_arrays.CASES[name], np.zeros(huge_arrays.SIZE, np.uint8)
    for start in (0, 2**31 - 2**20):
        places = np.arange(start, min(start + 2**22, x.size))
        x[start : start + 2**22] = places % huge_arrays.PERIOD
    assert case.is_right(hlow.compile(case.module())(x.reshape(case.dims), *case.others)[0])


@pytest.mark.parametrize("name", huge_arrays.CASES)
def test_a_gpu_kernel_on_a_huge_array_counts_in_64_bits(name, monkeypatch):
    index_types, finish = [], Kernel.finish

    def note(k, **attributes):
        if any(int(n) >= 2**31 for n in re.findall(r"dereferenceable\((\d+)", str(k.parameters))):
            index_types.append(k.index_type)
        finish(k, **attributes)

    monkeypatch.setattr(Kernel, "finish", note)
    code_for(huge_arrays.CASES[name].module())
    assert set(index_types) == {DType.S64}
