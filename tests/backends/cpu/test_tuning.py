"""A threshold that is set takes effect in the next compile, and the results stay right."""

import pytest
from support.pipeline import check_on_cpu, cpu_code

from hlow.backends.cpu import tuning

DOT = """y = f32[20,40] dot(f32[20,600] parameter(0), f32[600,40] parameter(1)),
    lhs_contracting_dims={1}, rhs_contracting_dims={0}"""
SORT = """y = sort(f32[300007] parameter(0)), dimensions={0},
    to_apply={ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = compare(a, b), direction=LT }"""


@pytest.mark.parametrize(
    ("name", "value", "program"),
    [
        ("TASK_COST", 10, "y = negate(f32[5000] parameter(0))"),
        ("GEMM_MOST_KC", 64, DOT),
        ("GEMM_LEAST_SPLIT_K", 100, DOT),
        ("RADIX_DIGIT_BITS", 16, SORT),
    ],
)
def test_a_threshold_can_be_varied(name, value, program, monkeypatch):
    usual = cpu_code(program).text
    monkeypatch.setattr(tuning, name, value)
    assert cpu_code(program).text != usual
    check_on_cpu(program, cache=False)
