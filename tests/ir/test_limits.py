import numpy as np
import pytest
from support.over_limits import PROGRAMS

import hlow
from hlow.ir.limits import MAX_RANK


@pytest.mark.parametrize("limit, make", PROGRAMS.values(), ids=PROGRAMS)
def test_a_program_beyond_a_limit_is_refused_with_that_limit(limit, make):
    with pytest.raises(hlow.UnsupportedError, match=limit):
        hlow.compile(make())


@pytest.mark.parametrize("device", ["cpu", "interpreter", "cuda-sim"])
def test_the_highest_rank_works(device):
    dims = (2, 1, 1, 1) * (MAX_RANK // 4)
    b = hlow.Builder()
    flipped = b.transpose(b.parameter("s32", dims), dimensions=range(MAX_RANK)[::-1])
    padded = b.pad(flipped, 1, padding=[(1, 0)] + [(0, 0)] * (MAX_RANK - 1))
    module = b.build(b.reduce(padded, 0, dimensions=[3], to_apply=b.add))
    x = np.arange(256, dtype=np.int32).reshape(dims)
    wanted = np.concatenate([np.ones_like(x.T), x.T]).sum(3)
    np.testing.assert_array_equal(hlow.compile(module, device)(x)[0], wanted)
