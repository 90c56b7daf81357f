"""Random JAX programs give the interpreter's results. `support.differ` runs many more of them."""

import dataclasses
import operator

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import differ, leeway
from support.pipeline import normalised
from support.random_programs import Program

import hlow
from hlow.backends.cpu import pipeline
from hlow.interpreter import evaluate
from hlow.ir import Op, build
from hlow.ir.rewrite import Rules, rewrite
from hlow.options import Options
from hlow.passes.fusion import instruction_fusion


# The last two: f16 butterflies where a conversion takes many instructions, and a select that becomes a maximum.
@pytest.mark.parametrize("seed", [*range(40), 8989, 12939])
def test_a_seed_passes(seed):
    assert differ.failure_of_seed(seed) is None


def test_a_seed_always_gives_one_program():
    first, second = differ.case_of(3), differ.case_of(3)
    assert first.program.module.entry == second.program.module.entry and first.options == second.options
    np.testing.assert_equal(first.program.arguments, second.program.arguments)


def test_every_option_that_changes_the_code_is_tried():
    others = {"cache", "dump", "generic_kernels"}  # the last is JAX's alone, and `support.generic_programs` tries it
    assert {option.name for option in dataclasses.fields(Options)} - others == differ.OPTIONS.keys()


def stepped(x, steps):
    return (x.view(np.int32) + np.int32(steps)).view(np.float32)


X = np.float32([0.3, -1.7, 2.9, -0.0, np.inf])


@pytest.mark.parametrize(
    ("function", "change", "is_allowed"),
    [
        (lambda x: x[:3] / 3, lambda y: stepped(y, 1), False),
        (lambda x: x[:3] * 3, lambda y: stepped(y, 1), False),
        (lambda x: x[:3] + 3, lambda y: stepped(y, 1), False),
        (lambda x: x[2] * x[2] + 1, lambda y: stepped(y, 1), True),
        (lambda x: jnp.exp(x[:3]), lambda y: stepped(y, 3), True),
        (lambda x: jnp.exp(x[:3]), lambda y: stepped(y, 30), False),
        (lambda x: x[:3].sum(), lambda y: stepped(y, 2), True),
        (lambda x: x[:3].sum(), lambda y: y + np.float32(1e-4), False),
        (lambda x: jnp.floor(x[:3]).sum(), lambda y: y + np.float32(1e-7), False),
        (lambda x: jnp.argmax(jnp.exp(x)), lambda y: y - 1, False),
        (jnp.sin, lambda y: y + np.float32(0), False),
        (jnp.sin, np.nan_to_num, False),
        (jnp.exp, np.nan_to_num, False),
    ],
)
def test_only_the_errors_that_the_numerics_allow_pass(function, change, is_allowed):
    entry = normalised(hlow.lower(function, X))
    (wanted,) = evaluate(entry, [X])
    assert (leeway.excess([np.asarray(change(wanted))], [wanted], entry, [X]) is None) == is_allowed


def test_a_maximum_that_loses_nan_is_found(monkeypatch):
    rules, simplify = Rules(), pipeline.simplify
    rules.on(Op.MAXIMUM)(lambda node: build.select(operator.gt(*node.operands), *node.operands))
    monkeypatch.setattr(pipeline, "simplify", lambda x: simplify(rewrite(x, rules)))
    assert any((differ.failure_of_seed(seed) or [""])[0] == "wrong" for seed in range(200))


def stacked(x):
    values = list(x)
    for i in range(60):
        values[i % 20] = values[(i * 3 + 1) % 20] * values[(i * 7 + 2) % 20] + jnp.cos(values[i % 20])
    return jnp.stack(values)


def butterflies(x):
    for level in range(x.shape[1].bit_length() - 1):
        low, high = jnp.unstack(x.reshape(len(x), -1, 2, 1 << level), axis=2)
        x = jnp.stack([low + high, low - high], 2).reshape(x.shape)
    return x


def long_work_on_many_parts(x):
    y = jnp.concatenate([row * i for i, row in enumerate(x)])
    for _ in range(12):
        y = lax.sin(y)
    return y


def program_of(function, dims):
    x = np.random.default_rng(0).uniform(-0.5, 0.5, dims).astype(np.float32)
    return Program(hlow.lower(function, x), [x])


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
@pytest.mark.parametrize(
    ("function", "dims"),
    [(stacked, (20,)), (stacked, (20, 9)), (butterflies, (4, 256)), (long_work_on_many_parts, (30, 50))],
)
def test_code_is_in_proportion_to_the_program(function, dims, device):
    assert differ.failure_of(program_of(function, dims), device, {}) is None


def test_code_out_of_proportion_is_found(monkeypatch):
    monkeypatch.setattr(instruction_fusion, "allows_pieces", lambda *_: True)
    assert differ.failure_of(program_of(long_work_on_many_parts, (30, 50)), "cpu", {})[0] == "code"
