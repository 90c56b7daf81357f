from hlow.ir import Computation, Op, Origin, Shape, build
from hlow.ir.dtypes import F32
from hlow.ir.subgraphs import extract, replace_uses

X, Y = (build.parameter(i, Shape(F32, (6,))) for i in range(2))


def test_what_a_subgraph_reads_becomes_its_parameters_once_each():
    negated = -Y
    view = build.reshape(total := negated + X, (2, 3))
    square = view * view
    body, operands = extract("f", [total, square], [square], lambda x: Origin(x.op.text))
    assert operands == [negated, X]
    assert [x.origin.name for x in body.parameters] == ["negate", "parameter"]
    assert [x.op for x in body.nodes[2:]] == [Op.ADD, Op.RESHAPE, Op.MULTIPLY, Op.TUPLE]


def test_a_cut_makes_a_parameter_even_of_a_member_and_a_stand_in_makes_none():
    total = X + Y
    square, zeros = total * total, build.full(Y.shape, 0)
    body, operands = extract("f", [total, square], [square], lambda _: None, {Y: zeros}.get, {(square, 1)})
    assert operands == [X, total]
    left, right = body.results[0].operands
    assert left.operands == (body.parameters[0], zeros) and right is body.parameters[1]


def test_a_replacement_may_use_a_later_node_that_is_replaced_too():
    early, late = -X, -Y
    computation = Computation("f", [X, Y], early + late)
    new = replace_uses(computation, {early: abs(late), late: Y * Y})
    square = Y * Y
    assert new == Computation("f", [X, Y], abs(square) + square)
    assert replace_uses(computation, {early: early}) is computation
