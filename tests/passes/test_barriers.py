import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.fuzz import difference
from support.pipeline import check_on_cpu, fused, fusions, normalised, plan_of, thunks_of, whole_numbers
from support.random_programs import random_program

import hlow
from hlow.buffers.thunks import Copy, Fill
from hlow.ir import Computation, Module, Op, Shape, build
from hlow.ir.rewrite import map_callees
from hlow.passes.barriers import barrier

LAYERS, WIDE = 8, np.zeros((512, 128), np.float32)
X, WEIGHTS = np.zeros((512, 16), np.float32), [(np.zeros((16, 128), np.float32), np.zeros((128, 16), np.float32))]


def layer(weights, x):
    up, down = weights
    return x + jnp.sin(jnp.tanh(x @ up)) @ down


def scanned_layer(weights, x):
    return lax.scan(lambda x, _: (layer(weights, x), None), x, length=2)[0]


def gradient_of(block):
    def loss(weights, x):
        for each in weights:
            x = block(each, x)
        return (x * x).sum()

    return hlow.lower(jax.value_and_grad(loss), WEIGHTS * LAYERS, X)


def barriers_in(computation):
    return [node for node in computation.nodes if node.op is Op.OPT_BARRIER]


@pytest.mark.parametrize("block", [layer, scanned_layer])
def test_checkpoints_lower_the_scratch(block):
    plain, repeating = (plan_of(gradient_of(each)) for each in (block, jax.checkpoint(block)))
    assert plain.scratch_bytes > LAYERS * WIDE.nbytes
    assert repeating.scratch_bytes < plain.scratch_bytes / 4
    assert len(thunks_of(repeating, Copy)) <= len(thunks_of(plain, Copy)) + 2 * LAYERS * (block is scanned_layer)


@pytest.mark.parametrize(
    "device, options", [("cpu", {}), ("cpu", {"trap_nans": True}), ("cuda-sim", {})], ids=["cpu", "traps", "cuda-sim"]
)
def test_checkpoints_keep_the_gradient(device, options):
    def loss(w, x):
        for _ in range(3):
            x = jax.checkpoint(lambda x: jnp.sin(x * w) - jnp.cos(x).mean(1, keepdims=True))(x)
        return x.sum()

    w, x = (np.random.default_rng(0).standard_normal(dims, np.float32) for dims in ((64,), (80, 64)))
    module = hlow.lower(jax.value_and_grad(loss), w, x)
    assert len(barriers_in(fused(module))) >= 2
    for got, want in zip(hlow.compile(module, device, **options)(w, x), jax.value_and_grad(loss)(w, x)):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-3)


def test_a_barrier_that_saves_nothing_does_not_hinder_fusion():
    alone = hlow.lower(lambda x: lax.optimization_barrier(x + 1) * 2, WIDE)
    small = hlow.lower(lambda x: jnp.sin(lax.optimization_barrier(x)) * jnp.sin(x), X[:4])
    for module in (alone, small):
        assert barriers_in(normalised(module)) == []
        assert len(fusions(fused(module))) == 1


def test_a_checkpoint_in_a_scan_needs_no_barrier():
    def loss(weights, x):
        return lax.scan(lambda x, w: (jax.checkpoint(layer)(w, x), None), x, weights)[0].sum()

    module = hlow.lower(jax.grad(loss), tuple(np.stack([w] * LAYERS) for w in WEIGHTS[0]), X)
    bodies = [node.attrs["body"] for node in normalised(module).nodes if node.op is Op.LOOP]
    assert [barriers_in(body) for body in bodies] == [[], []]


def test_a_broadcast_is_not_written_out_for_a_barrier():
    def f(x, row):
        y, rows, ones = lax.optimization_barrier((x, jnp.broadcast_to(row, x.shape), jnp.ones_like(x)))
        return x * y + rows + ones

    module = hlow.lower(f, WIDE, WIDE[0])
    assert [repr(node.type) for node in barriers_in(fused(module))] == ["(f32[512,128], f32[128])"]
    plan = plan_of(module)
    assert (plan.scratch_bytes, len(thunks_of(plan)), thunks_of(plan, Fill)) == (0, 1, [])
    check_on_cpu(module)


def test_an_array_and_its_twin_behind_a_barrier_are_one_memory():
    def f(x, i):
        x = jnp.sort(x)
        twin, same = lax.optimization_barrier((x, x))
        return lax.dynamic_update_slice(twin, x[::-1][:9], (i, i)), x[::-1] + 1, lax.optimization_barrier(same)

    module = hlow.lower(f, WIDE, np.int32(0))
    assert len(barriers_in(fused(module))) == 2
    check_on_cpu(module, [*whole_numbers(module.entry.parameter_shapes[:1]), np.int32(3)])


def test_complex_arrays_pass_a_barrier():
    module = hlow.lower(lambda z: lax.optimization_barrier((z, z.real))[0] * z, WIDE.astype(np.complex64))
    assert len(barriers_in(fused(module))) == 1
    check_on_cpu(module)


def test_dynamic_sizes_pass_a_barrier():
    run = hlow.compile("""
        x = f32[<=9000] parameter(0)
        y = f32[<=9000] opt-barrier(x)
        ROOT z = f32[<=9000] add(x, y)
    """)
    assert run(np.ones(3, np.float32))[0].tolist() == [2, 2, 2]


def with_barriers(computation, rng):
    """Some arrays pass a barrier together, and some of their users read what comes out."""
    forms, arrays = {}, []
    for node in computation.nodes:
        new = node.with_operands([rng.choice(forms[x]) for x in node.operands]) if node.operands else node
        if node.op in (Op.WHILE, Op.CONDITIONAL, Op.CALL):
            new = map_callees(new, lambda callee: with_barriers(callee, rng))
        forms[node] = [new]
        arrays += [node] * isinstance(node.type, Shape)
        if arrays and rng.random() < 0.3:
            chosen = rng.choices(arrays[-6:], k=rng.randint(1, 3))
            for x, passed in zip(chosen, build.elements(barrier([forms[x][-1] for x in chosen]))):
                forms[x].append(passed)
    return Computation(computation.name, computation.parameters, forms[computation.root][-1])


@pytest.mark.parametrize("seed", range(12))
def test_barriers_anywhere_change_no_result(seed, monkeypatch):
    monkeypatch.setattr("hlow.passes.barriers._LEAST_SAVED", 0)
    monkeypatch.setattr("hlow.buffers.assignment._WORTH_OVERWRITING", 0)
    rng = random.Random(seed)
    program = random_program(rng, large=False)
    program = program._replace(module=Module("m", with_barriers(program.module.entry, rng)))
    assert difference(program, "cpu" if seed % 4 else "cuda-sim") is None
