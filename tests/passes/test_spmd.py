"""The SPMD partitioner, on programs of the IR. tests/jax/sharded_programs.py has those that JAX writes."""

import pytest
from support import random_shardings


@pytest.mark.parametrize(("device", "seeds"), [("interpreter", range(150)), ("cpu", range(150, 160))])
def test_random_programs_with_random_shardings_agree_with_one_device(device, seeds):
    for seed in seeds:
        assert random_shardings.difference(*random_shardings.case_of(seed), device) is None, seed
