"""Random nests of loops and switches, with dead, constant and repeated state, and side effects whose order shows."""

import random

import numpy as np
import pytest

from hlow.interpreter import evaluate
from hlow.ir import Computation, DType, Op, Shape, build, make
from hlow.ir.verifier import verify
from hlow.passes.simplify import simplify
from hlow.runtime.host import Host

SCALAR = Shape(DType.S32)


def number(n):
    return build.constant(n, DType.S32)


def computation(rng, count, depth, finish):
    parameters = [build.parameter(i, SCALAR) for i in range(count)]
    values, effects = [*parameters, number(rng.randrange(3))], []
    for _ in range(rng.randrange(1, 6)):
        some = rng.choices(values, k=rng.randrange(2, 5))
        match rng.randrange(8 if depth else 5):
            case 0 if rng.random() < 0.4:
                effects.append(
                    make(Op.RNG_GET_AND_UPDATE_STATE, shape=Shape(DType.U64, [2]), delta=rng.randrange(1, 9))
                )
                values += [build.convert(x, DType.S32) for x in build.scalars(effects[-1])]
            case 5 | 6:
                effects.append(loop(rng, some, depth - 1))
                effects += [effects[-1].with_operands(effects[-1].operands)] * (rng.random() < 0.3)
                values += [x for twin in effects[-2:] if twin.op is Op.LOOP for x in build.elements(twin)]
            case 7:
                branches = [computation(rng, len(some), depth - 1, lambda xs: rng.choices(xs, k=2)) for _ in range(2)]
                effects.append(make(Op.SWITCH, rng.choice(values) & 1, *some, branch_computations=branches))
                values += build.elements(effects[-1])
            case _:
                values.append(some[0].apply(rng.choice([Op.ADD, Op.MULTIPLY, Op.SUBTRACT, Op.XOR]), some[1]))
    return Computation("part", parameters, build.tuple_of(finish(values)), effects)


def loop(rng, operands, depth):
    def next_state(values):
        return [values[0] + 1, *(rng.choice([x, *rng.choices(values, k=2)]) for x in values[1:carried])]

    count, carried, trips = len(operands) + 1, rng.randrange(2, len(operands) + 2), rng.choice([0, 1, 2, 3, 3])
    is_counted = rng.random() < 0.5
    condition = build.trace("more", [SCALAR] * count, lambda i, *xs: i < (trips if is_counted else xs[-1] * 3 & 3))
    return make(Op.LOOP, number(0), *operands, condition=condition, body=computation(rng, count, depth, next_state))


def check(seed):
    rng = random.Random(seed)
    before = computation(rng, 3, 3, lambda values: values[-2:])
    after = simplify(before)
    verify(after)
    arguments = [np.int32(rng.randrange(100)) for _ in range(3)]
    hosts = Host(), Host()
    assert evaluate(after, arguments, hosts[0]) == evaluate(before, arguments, hosts[1]), seed
    assert hosts[0].advance_rng(0).tolist() == hosts[1].advance_rng(0).tolist(), seed
    return after


@pytest.mark.parametrize("first", [0, 100])
def test_results_and_side_effects_are_kept_and_nothing_is_left_to_do(first):
    for seed in range(first, first + 100):
        after = check(seed)
        for each in after.call_graph():
            each.is_simplified = False
        assert simplify(after) == after, seed
