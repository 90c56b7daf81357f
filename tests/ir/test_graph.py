import numpy as np
import pytest

from hlow.errors import ShapeError, UnsupportedError
from hlow.frontends import parse
from hlow.ir import Computation, DType, Module, Op, Shape, build, make
from hlow.ir.attributes import Alias
from hlow.ir.rewrite import Rules, rewrite
from hlow.ir.shapes import UNKNOWN
from hlow.ir.verifier import verify

VECTOR = Shape(DType.F32, (3,))


def entry(text):
    return parse("x = f32[3] parameter(0)\n" + text).entry


def test_shapes_are_equal_whatever_their_layouts_and_bounds():
    plain, laid_out = Shape(DType.F32, (2, 3)), Shape(DType.F32, (2, 3), (0, 1), (1,))
    assert plain == laid_out and hash(plain) == hash(laid_out) and str(laid_out) == "f32[2,<=3]{0,1}"
    assert Shape(DType.F32, (UNKNOWN, 3)).admits(plain) and not Shape(DType.F32, (UNKNOWN, 2)).admits(plain)


def test_types_from_numpy():
    assert all(DType.of(dtype.numpy) is dtype for dtype in DType if dtype is not DType.TOKEN)
    assert DType.of(">i2") is DType.S16
    with pytest.raises(UnsupportedError, match="no element type"):
        DType.of(object)


def test_computations_are_equal_up_to_names():
    assert entry("a = f32[3] negate(x)") == entry("unused = f32[3] abs(x)\nb = f32[3] negate(x)")
    assert entry("a = f32[3] negate(x)") != entry("a = f32[3] abs(x)")
    assert entry("a = f32[] constant(0)") != entry("a = f32[] constant(-0)")
    assert entry("a = f32[1,3]{0,1} bitcast(x)") != entry("a = f32[1,3]{1,0} bitcast(x)")


def test_operators_broadcast_numbers():
    expected = "two = f32[] constant(2)\nb = f32[3] broadcast(two), dimensions={}\ny = f32[3] subtract(b, x)"
    assert build.trace("f", [VECTOR], lambda x: np.float32(2) - x) == entry(expected)


def test_rules_apply_to_what_rules_make_and_repeats_merge():
    rules = Rules()
    rules.on(Op.SUBTRACT)(lambda node: node.operands[0] + -node.operands[1])
    rules.on(Op.NEGATE)(lambda node: node.operands[0].operands[0] if node.operands[0].op is Op.NEGATE else None)
    before = entry("n = f32[3] negate(x)\na = f32[3] subtract(x, n)\nb = f32[3] add(x, x)\nc = f32[3] multiply(a, b)")
    after = rewrite(before, rules)
    assert after == entry("a = f32[3] add(x, x)\nc = f32[3] multiply(a, a)")
    assert rewrite(after, rules) is after


def test_rewriting_keeps_effects_apart_and_in_order():
    call = 'f32[3] custom-call(x), custom_call_has_side_effect=true, custom_call_target="{}"\n'
    before = entry("".join(f"c{i} = {call.format(name)}" for i, name in enumerate("aab")) + "y = f32[3] negate(x)")
    rules = Rules()
    rules.on(Op.NEGATE)(lambda node: abs(node.operands[0]))
    after = rewrite(before, rules)
    assert after.root.op is Op.ABS and [x.attrs["custom_call_target"] for x in after.effects] == ["a", "a", "b"]


def test_rules_reach_callees_only_if_asked():
    rules = Rules()
    rules.on(Op.ADD)(lambda node: make(Op.MAXIMUM, *node.operands))
    total = build.trace("f", [VECTOR], lambda x: build.reduce(Op.ADD, x, [0]))
    assert rewrite(total, rules).root.attrs["to_apply"].root.op is Op.MAXIMUM
    assert rewrite(total, rules, nested=False) is total


def test_the_verifier_finds_what_make_was_not_asked_about():
    x, other = build.parameter(0, VECTOR), build.parameter(1, Shape(DType.S32, (3,)))
    whole = Computation("f", [x], -x)
    faults = {
        "operands must have one shape": Computation("f", [x, other], (x + x).with_operands([x, other])),
        "parameter of another computation": Computation("f", [x], other),
        r"expected parameter\(0\)": Computation("f", [other], other),
        "has no element 1": Module("m", whole, aliases=(Alias((), 1, ()),)),
        "a name for each array": Module("m", whole, input_names=("a", "b")),
    }
    verify(whole)
    for message, program in faults.items():
        with pytest.raises(ShapeError, match=message):
            verify(program)


@pytest.mark.parametrize(
    ("instruction", "other"),
    [
        ('f32[] custom-call(x), custom_call_target="f", operand_layout_constraints={f32[2,3]{0,1}}', ("0,1", "1,0")),
        ("f32[<=2,3] dynamic-reshape(x, n, n)", ("<=2,3", "2,<=3")),
    ],
)
def test_layouts_and_bounds_tell_computations_apart_where_they_matter(instruction, other):
    text = f"x = f32[2,3] parameter(0) n = s32[] parameter(1) y = {instruction}"
    assert parse(text).entry == parse(text).entry != parse(text.replace(*other)).entry
