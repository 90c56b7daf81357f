"""Small kernels that are independent share one fork; those that touch the same memory keep their order."""

import random

import numpy as np
import pytest
from support.fences import Fenced, Fences
from support.guarded import bits_of
from support.pipeline import cpu_code, module_of, normalised

import hlow
from hlow.backends.cpu.emitters.overlap import overlapped

SIZES = range(5000, 5006)
INDEPENDENT = "\n".join(f"y{n} = tanh(f32[{n}] parameter({i}))" for i, n in enumerate(SIZES))
INDEPENDENT += f"\nROOT all = tuple({', '.join(f'y{n}' for n in SIZES)})"


def groups_of(program, **options):
    code = cpu_code(program, **options)
    return [step for step in overlapped(code.plan.thunks, code.kernels, is_awake=False) if isinstance(step, list)]


def test_independent_kernels_share_one_job():
    module = module_of(INDEPENDENT)
    arguments = [np.linspace(-n / 2000, 1, n, dtype=np.float32) for n in SIZES]
    program = Fenced(normalised(module), threads=8)
    results = program.run(arguments, Fences(at_end=True, poison=0xFF), backwards=True)
    assert len(program.task_counts) == 1 and program.task_counts[0] >= len(SIZES)
    for x, y in zip(arguments, results):
        np.testing.assert_allclose(y, np.tanh(x), atol=1e-6)


def test_one_thread_has_nothing_to_overlap():
    assert groups_of(INDEPENDENT, threads=8) and not groups_of(INDEPENDENT, threads=1)


def tangled(seed):
    """Kernels of several shapes that read one another's results, which share the arena."""
    rng, b = random.Random(seed), hlow.Builder()
    values = [b.parameter("f32", (64 + i, 64 + i)) for i in range(5)]
    for _ in range(25):
        x = rng.choice(values[-7:])
        square = b.dot(x, x, lhs_contracting_dims=[1], rhs_contracting_dims=[rng.randrange(2)])
        values.append(b.tanh(square * 0.05))
    return b.build(*rng.sample(values[5:-3], 4), *values[-3:])


@pytest.mark.parametrize("seed", range(4))
def test_any_order_within_a_group_gives_the_same_bits(seed, monkeypatch):
    module = tangled(seed)
    shapes, rng = module.entry.parameter_shapes, np.random.default_rng(seed)
    arguments = [rng.standard_normal(shape.dims, np.float32) for shape in shapes]
    wanted = bits_of(hlow.compile(module, threads=1)(*arguments))
    assert groups_of(module, threads=64) and bits_of(hlow.compile(module, threads=64)(*arguments)) == wanted

    def backwards(*given, **options):
        for step in overlapped(*given, **options):
            yield from reversed(step) if isinstance(step, list) else [step]

    monkeypatch.setattr("hlow.backends.cpu.emitters.program.overlapped", backwards)
    assert bits_of(hlow.compile(module, threads=64, cache=False)(*arguments)) == wanted
