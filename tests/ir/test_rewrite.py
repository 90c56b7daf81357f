from hlow.ir import DType, Op, Shape, build
from hlow.ir.rewrite import CONTROL_FLOW, Rules, rebuild, rewrite

SCALAR = Shape(DType.S32)


def negate_sums(old, node):
    return -node if old.op is Op.ADD else node


def test_a_rebuild_that_changes_nothing_gives_the_same_computation():
    computation = build.trace("main", [SCALAR], lambda x: x * x)
    assert rebuild(computation, negate_sums) is computation


def test_a_replacement_may_hold_the_node_that_it_replaces():
    def negated_twice(x):
        inner = -(x + x)
        return -(inner + x)

    before = build.trace("main", [SCALAR], lambda x: x + x + x)
    assert rebuild(before, negate_sums) == build.trace("main", [SCALAR], negated_twice)


def test_only_the_callees_that_are_asked_for_are_rebuilt():
    def counting(step):
        return build.trace("main", [SCALAR], lambda x: build.loop([x], lambda i: i < 9, lambda i: [step(i)]))

    before = counting(lambda i: i + i)
    assert rebuild(before, negate_sums) is before
    assert rebuild(before, negate_sums, into=CONTROL_FLOW) == counting(lambda i: -(i + i))


def test_a_rule_is_tried_only_on_the_operands_that_it_names():
    rules, tried = Rules(), []
    rules.on(Op.SUBTRACT, first=[Op.NEGATE], last=[Op.ABS, Op.NOT])(lambda node: tried.append(node.operands[1].op))
    rewrite(build.trace("main", [SCALAR], lambda x: [-x - abs(x), -x - ~x, -x - x, x - ~x, abs(x) - -x]), Rules(rules))
    assert tried == [Op.ABS, Op.NOT]


def test_loops_on_the_same_operands_merge_only_if_their_bodies_are_equal():
    def loops(x):
        return [build.loop([x], lambda i: i < 9, lambda i, n=n: [i + n])[0] for n in (1, 2, 1)]

    first, second, third = rewrite(build.trace("main", [SCALAR], loops), Rules()).results
    assert first is third is not second
