import time

import numpy as np
import pytest

import hlow
from hlow.tools.check.arbitration import arbitrate
from hlow.tools.check.rounding import run_with_errors

MODULE = hlow.parse("x = f32[4] parameter(0)  y = subtract(exponential(log(x)), x)")
X = np.float32([1000.1, 2000.2, 3000.3, 4000.4])


def verdict(ours, theirs, tolerance=None, seconds=600):
    def interpret(seed):
        return run_with_errors(MODULE, [X], seed, time.monotonic() + seconds)

    return arbitrate(["y"], [np.full(4, ours, np.float32)], [np.full(4, theirs, np.float32)], interpret, tolerance)


@pytest.mark.parametrize("ours, theirs, blamed", [(1, 0, "hlow"), (0, 1, "XLA"), (1, 2, "hlow and XLA")])
def test_the_interpreter_excuses_neither_side_for_the_others_sake(ours, theirs, blamed):
    outcome, detail = verdict(ours, theirs)
    assert outcome == "differs" and detail.endswith(f"interpreter disagrees with {blamed}")


def test_rounding_is_an_excuse_only_if_it_is_shown_and_no_tolerance_is_given():
    assert verdict(1e-4, 1e-4) == ("agrees", "")
    assert verdict(1e-4, 0)[0] == "rounding"
    assert verdict(1e-4, 0, tolerance=0.1)[0] == "differs"
    outcome, detail = verdict(1e-4, 0, seconds=-1)
    assert outcome == "differs" and detail.endswith("it takes too long")
