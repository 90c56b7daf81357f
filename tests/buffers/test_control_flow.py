"""The planner on random nests of loops and branches, with side effects anywhere in them.

Each plan is carried out in NumPy, byte for byte in its arena, which takes far less time than compiling it.
"""

import random

import jax
import numpy as np
import pytest
from jax import lax
from support.pipeline import compilation_of, whole_numbers

import hlow
from hlow.backends.cpu import pipeline
from hlow.buffers.checker import OverlapError, check_plan
from hlow.buffers.planning import make_plan
from hlow.buffers.thunks import Call, Copy, Fill, For, Launch, Plan, Slice, Space, Switch, While
from hlow.interpreter import evaluate, evaluate_node
from hlow.ir import Computation, Op, Shape, TupleShape, build, make
from hlow.ir.dtypes import PRED, S32
from hlow.ir.host_calls import request_for
from hlow.ir.trees import flatten
from hlow.llvm.processors import host_target
from hlow.runtime.host import Host

SHAPES = [Shape(S32), Shape(S32, [4, 4]), Shape(S32, [4, 260])]  # the last is large enough to alternate, and to stack
POISON = 0x5A


class Nest:
    """One computation in the making. Its values are all s32, so every sum is exact."""

    def __init__(self, choices, shapes, depth):
        self.choices, self.depth, self.effects = choices, depth, []
        self.parameters = [build.parameter(i, shape) for i, shape in enumerate(shapes)]
        self.values = list(self.parameters)
        steps = [self.mix, self.running_total, self.update, self.report, self.barrier]
        for _ in range(choices.randint(0 if depth else 3, 4)):
            self.values += choices.choice(steps + [self.loop, self.loop, self.switch] * (depth < 3))()

    def returning(self, root):
        return Computation("nest", self.parameters, root, self.effects)

    def any(self):
        return self.choices.choice(self.values[-3:] + self.values)

    def some(self):
        return [self.any() for _ in range(self.choices.randint(1, 3))]

    def like(self, shape):
        if known := [x for x in self.values if x.type == shape and self.choices.random() < 0.7]:
            return self.choices.choice(known)
        x = self.any()
        total = build.reduce(Op.ADD, x, range(len(x.dims)))
        return self.choices.choice([build.broadcast(total, shape.dims), build.full(shape, 3)])

    def mix(self):
        x = self.like(self.choices.choice(SHAPES))
        return [make(Op.REVERSE, x, dimensions=range(len(x.dims))) * 3 + self.like(x.type), x + 1]

    def running_total(self):
        x = self.like(self.choices.choice(SHAPES[1:]))
        return [make(Op.CUMULATIVE, x, build.constant(0, S32), dimensions=[0], to_apply=build.combiner(Op.ADD, S32))]

    def update(self):
        x = self.like(self.choices.choice(SHAPES[1:]))
        row = build.slice_along(self.like(x.type), 0, 1, 2) + 1
        return [make(Op.DYNAMIC_UPDATE_SLICE, x, row, self.like(SHAPES[0]), build.constant(0, S32))]

    def report(self):
        attrs = {"custom_call_target": "report", "custom_call_has_side_effect": True}
        call = make(Op.CUSTOM_CALL, self.any() + 7, shape=TupleShape(()), **attrs)
        self.effects.append(make(Op.HOST_CALL, *call.operands, shape=call.type, request=request_for(call)))
        return []

    def barrier(self):
        return build.elements(make(Op.OPT_BARRIER, build.tuple_of(self.some())))

    def inner(self, operands):
        return Nest(self.choices, [x.type for x in operands], self.depth + 1)

    def loop(self):
        state = [build.constant(0, S32), *self.some()]
        operands = state + self.some()
        condition, body = self.inner(operands), self.inner(operands)
        goes_on = condition.parameters[0] < self.choices.randint(0, 4)
        if self.choices.random() < 0.5:
            goes_on &= (condition.like(SHAPES[0]) & 7).ne(5)
        following = build.tuple_of([body.parameters[0] + 1, *(body.like(x.type) for x in state[1:])])
        self.effects.append(
            make(Op.LOOP, *operands, condition=condition.returning(goes_on), body=body.returning(following))
        )
        return build.elements(self.effects[-1])

    def switch(self):
        operands, shapes = self.some(), [x.type for x in self.some()]
        nests = [self.inner(operands) for _ in range(self.choices.randint(2, 3))]
        branches = [nest.returning(build.tuple_of(map(nest.like, shapes))) for nest in nests]
        self.effects.append(make(Op.SWITCH, self.like(SHAPES[0]) & 3, *operands, branch_computations=branches))
        return build.elements(self.effects[-1])


class Machine:
    """Runs a plan. Memory starts as poison, and a kernel's workspace ends as that."""

    def __init__(self, plan, arguments):
        self.memory = {
            Space.SCRATCH: [np.full(plan.scratch_bytes, POISON, np.uint8)],
            Space.OUTPUT: [np.full(shape.nbytes, POISON, np.uint8) for shape in plan.outputs],
            Space.INPUT: [x.flatten().view(np.uint8) for x in arguments],
            Space.CONSTANT: [x.flatten().view(np.uint8) for x in plan.constants],
        }
        for output, given in plan.donations.items():
            self.memory[Space.OUTPUT][output] = self.memory[Space.INPUT][given]
        self.run(plan.thunks)
        self.results = [self.array(Slice(x.nbytes, Space.OUTPUT, i), x) for i, x in enumerate(plan.outputs)]

    def bytes(self, each):
        return self.memory[each.space][each.number][each.offset : each.offset + each.nbytes]

    def array(self, each, shape):
        return self.bytes(each).view(shape.dtype.numpy).reshape(shape.dims)

    def run(self, thunks):
        for thunk in thunks:
            match thunk:
                case Launch() | Call():
                    self.execute(thunk)
                case Copy(source, destination):
                    self.bytes(destination)[:] = self.bytes(source)
                case Fill(destination, pattern):
                    self.bytes(destination).view(np.uint32 if pattern else np.uint8)[:] = pattern
                case For(count, body):
                    self.run(body * count)
                case While(condition, predicate, body):
                    self.run(condition)
                    while self.array(predicate, Shape(PRED)):
                        self.run(body + condition)
                case Switch(choice, branches):
                    self.run(branches[min(int(self.array(choice, Shape(S32))), len(branches) - 1)])

    def execute(self, thunk):
        operands = [self.array(each, x.shape).copy() for each, x in zip(thunk.inputs, thunk.node.operands)]
        results = flatten(evaluate_node(thunk.node, operands, Host()))
        for each, shape, result in zip(thunk.outputs, thunk.node.type.leaves(), results, strict=True):
            self.array(each, shape)[...] = result
        if isinstance(thunk, Launch):
            self.bytes(thunk.workspace)[:] = POISON


@pytest.fixture
def reported():
    reports = []
    hlow.register_custom_call("report", lambda xs, _: reports.append(xs[0].tobytes()), convention="buffers")
    yield reports
    hlow.register_custom_call("report", None)


@pytest.mark.parametrize("seed", range(60))
def test_a_plan_of_nested_control_flow_gives_the_results_and_the_effects(seed, reported):
    choices = random.Random(seed)
    nest = Nest(choices, SHAPES, 0)
    entry, arguments = nest.returning(build.tuple_of(nest.some())), whole_numbers(SHAPES, seed)
    wanted = evaluate(entry, arguments, Host()), reported.copy()
    reported.clear()

    compilation = compilation_of(entry)
    compilation.normal_form = entry  # it is flat already, and front ends make no such loops
    fused = compilation.run(pipeline.passes(compilation, host_target()))
    plan = make_plan(fused, lambda _: choices.choice([0, 64]), donated=choices.sample(range(3), seed % 3))
    np.testing.assert_equal((tuple(Machine(plan, arguments).results), reported), wanted)


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
def test_a_predicate_outlasts_a_callback_that_follows_it(device):
    seen = []

    def goes_on(x):
        is_low = x[0] < 3
        jax.debug.callback(lambda y: seen.append(y.sum()), lax.sort(lax.sort(x + is_low)[::-1] - 1))
        return is_low

    x = np.zeros(10, np.int32)
    (result,) = hlow.compile(hlow.lower(lambda x: lax.while_loop(goes_on, lambda x: x + 1, x), x), device)(x)
    assert (np.asarray(result).tolist(), seen) == ([3] * 10, [0, 10, 20, 20])


def test_gamma_samples_are_the_same_with_nans_trapped():
    key = np.zeros(2, np.uint32)
    module = hlow.lower(lambda key: jax.random.gamma(key, 0.5, (50,)), key)
    trapped, plain = (hlow.compile(module, "cpu", trap_nans=traps)(key) for traps in (True, False))
    np.testing.assert_allclose(trapped, plain, rtol=1e-5)  # a product that is checked has two uses, so it is rounded


def test_the_checker_finds_a_result_that_the_last_condition_destroys():
    state, other, predicate = Slice(64), Slice(64), Slice(1, offset=64)
    loop = While([Fill(other, 0), Fill(predicate, 0)], predicate, [Fill(state, 0)])
    with pytest.raises(OverlapError, match="overwritten"):
        check_plan(Plan([Fill(state, 0), loop, Copy(state, Slice(64, Space.OUTPUT), "")], (), (), [], 128))
