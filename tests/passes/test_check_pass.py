"""`check_pass` must fail a wrong rule, even when the text that it leaves is the expected one."""

import pytest
from support.pipeline import check_pass, normalised

from hlow.ir import Computation, Module, Op, build, make

TOTAL = "compare(x, y), direction={}, type=TOTALORDER"

WRONG_RULES = {
    "x - x is 0": ("subtract(x, x)", lambda x, y: build.full(x.shape, 0)),
    "x + 0 is x": ("add(x, zero)", lambda x, y: x),
    "x * 0 is 0": ("multiply(x, zero)", lambda x, y: y),
    "0 - x is -x": ("subtract(zero, x)", lambda x, y: -y),
    "x == x": ("compare(x, x), direction=EQ", lambda x, y: x.eq(x) | x.ne(x)),
    "x >= y is not x < y": ("compare(x, y), direction=GE", lambda x, y: ~(x < y)),
    "the total order is the usual one": (TOTAL.format("LT"), lambda x, y: x < y),
    "only NaN is special in the total order": (TOTAL.format("EQ"), lambda x, y: x.eq(y) | (x.ne(x) & y.ne(y))),
    "a maximum is a select": ("maximum(x, y)", lambda x, y: build.select((x > y) | x.ne(x), x, y)),
    "x / 3 is x * (1 / 3)": ("divide(x, three)", lambda x, y: x * (1 / 3)),
    "a root undoes a square": ("sqrt(multiply(x, x))", lambda x, *_: make(Op.ABS, x.operands[0])),
}


@pytest.mark.parametrize("dims", ["", "4"])
@pytest.mark.parametrize("name", WRONG_RULES)
def test_a_planted_rule_is_caught(name, dims):
    instruction, replacement = WRONG_RULES[name]
    program = f"""
        x = f32[{dims}] parameter(0)  y = f32[{dims}] parameter(1)
        zero = f32[{dims}] broadcast(f32[] constant(0)), dimensions={{}}
        three = f32[{dims}] broadcast(f32[] constant(3)), dimensions={{}}
        z = {instruction}
    """
    old = normalised(program)
    new = Computation("main", old.parameters, build.tuple_of([replacement(*old.results[0].operands)]))
    with pytest.raises(AssertionError, match="the results differ"):
        check_pass(lambda _: new, program, Module("main", new))
