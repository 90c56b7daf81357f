from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hlow
from hlow.errors import ArgumentError, ExecutionError

ECHO_TWICE = """
HloModule echo
body {
  state = (s32[], token[]) parameter(0)
  i = s32[] get-tuple-element(state), index=0
  before = token[] get-tuple-element(state), index=1
  fed = (f32[2], token[]) infeed(before)
  x = f32[2] get-tuple-element(fed), index=0
  between = token[] get-tuple-element(fed), index=1
  y = f32[2] negate(x)
  pair = (s32[], f32[2]) tuple(i, y)
  after = token[] outfeed(pair, between), outfeed_shape=(s32[], f32[2])
  one = s32[] constant(1)
  next = s32[] add(i, one)
  ROOT new = (s32[], token[]) tuple(next, after)
}
condition {
  state = (s32[], token[]) parameter(0)
  i = s32[] get-tuple-element(state), index=0
  two = s32[] constant(2)
  ROOT more = pred[] compare(i, two), direction=LT
}
ENTRY main {
  zero = s32[] constant(0)
  start = token[] after-all()
  state = (s32[], token[]) tuple(zero, start)
  loop = (s32[], token[]) while(state), condition=condition, body=body
  ROOT unrelated = s32[] constant(7)
}
"""


@pytest.fixture(params=["interpreter", "cpu"])
def run(request):
    return hlow.compile(ECHO_TWICE, device=request.param)


def test_a_running_program_converses_with_its_caller(run):
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(run)
        for i in range(2):
            run.infeed.put(np.float32([i, 5]))
            step, echo = run.outfeed.get()
            assert (step, echo.tolist()) == (i, [-i, -5])
        assert result.result() == (7,)


def test_a_queue_holds_copies(run):
    x = np.float32([1, 2])
    for _ in range(2):
        run.infeed.put(x)
        x += 1
    run.infeed.close()
    run()
    assert [run.outfeed.get()[1].tolist() for _ in range(len(run.outfeed))] == [[-1, -2], [-2, -3]]


def test_an_infeed_of_the_wrong_shape_is_an_error(run):
    run.infeed.put(np.float32([1, 2, 3]))
    with pytest.raises(ExecutionError, match=r"gave float32\[3\], but the program takes float32\[2\]"):
        run()


def test_closing_the_infeed_wakes_the_program(run):
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(run)
        run.infeed.put(np.float32([1, 2]))
        run.outfeed.get()
        run.infeed.close()
        with pytest.raises(ExecutionError, match="infeed queue is closed"):
            result.result()


def test_a_ragged_list_is_refused(run):
    with pytest.raises(ArgumentError, match="an array or a tuple of arrays"):
        run.infeed.put([np.zeros(2), np.zeros(3)])


def test_an_empty_infeed_times_out(run):
    run.infeed.timeout = 0
    with pytest.raises(ExecutionError, match="still empty after 0 s"):
        run()


def test_a_closed_outfeed_is_an_error(run):
    run.infeed.put(np.float32([1, 2]))
    run.outfeed.close()
    with pytest.raises(ExecutionError, match="outfeed queue is closed"):
        run()
