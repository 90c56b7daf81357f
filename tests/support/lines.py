"""Compile a function of nodes for the CPU, for the tests of kernels that work along one axis."""

import numpy as np
from support.lanes import assert_identical
from support.lowering import traced
from support.pipeline import cpu_code

import hlow
from hlow.interpreter import evaluate
from hlow.ir import Module, Op


def on_cpu(function, *arrays, **options):
    return hlow.compile(Module("lines", traced(function, *arrays)), device="cpu", cache=False, **options)(*arrays)


def check_exactly(function, *arrays, **options):
    expected = evaluate(traced(function, *arrays), arrays)
    for actual, wanted in zip(on_cpu(function, *arrays, **options), expected, strict=True):
        assert_identical(actual, np.ascontiguousarray(wanted))


def drawn(values, *dims, seed=0):
    return np.random.default_rng(seed).choice(values, dims)


def strategy_names(computation, **options):
    """How the CPU runs each kernel."""
    code = cpu_code(computation, **options)
    return [code.kernels.strategy(x).name for x in code.fused.nodes if x.op is Op.FUSION]
