"""Loops of independent members, as JAX emits them, against the interpreter."""

import pytest
from support.ensembles import check, random_program


@pytest.mark.parametrize("seed", range(8))
def test_random_vmapped_loops(seed):
    function, arguments, _ = random_program(seed)
    check(function, arguments)
