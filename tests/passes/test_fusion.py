import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.pipeline import check_on_cpu, cpu_code, fused, fusions, plan_of

import hlow
from hlow.ir import Op
from hlow.ir.fusions import FusionKind


def lowered(f, *dims):
    return hlow.lower(f, *(jax.ShapeDtypeStruct(each, "float32") for each in dims))


def count(op, computation):
    """How many times an op is written, in all kernels."""
    return sum(
        (node.op is op) + sum(count(op, c) for c in node.callees if node.op is Op.FUSION) for node in computation.nodes
    )


def test_a_chain_with_several_results_is_one_multi_output_fusion():
    def update(p, g, m):
        m = 0.9 * m + g
        return p - jnp.tanh(m), m

    (kernel,) = fusions(fused(lowered(update, *[(300, 70)] * 3)))
    assert len(kernel.attrs["calls"].results) == 2


@pytest.mark.parametrize(
    ("f", "kind"),
    [
        (jnp.sin, "kLoop"),
        (lambda x: -x.sum(0), "kInput"),
        (lambda x: jnp.tanh(x @ x), "kOutput"),
        (jnp.sort, "kCustom"),
    ],
)
def test_a_fusion_has_the_kind_of_its_hero(f, kind):
    assert fusions(fused(lowered(f, (96, 96))))[-1].attrs["kind"] == kind


def test_fusions_that_differ_only_in_their_reasons_are_equal():
    def f(x, y):
        return jnp.sin(jnp.sort(x)), jnp.sin(y)

    bodies = [kernel.attrs["calls"] for kernel in fusions(fused(lowered(f, (96, 96), (96, 96))))]
    one, other = (x for x in bodies if count(Op.SINE, x))
    assert one.parameters[0].origin.why_not_fused != other.parameters[0].origin.why_not_fused
    assert one == other


@pytest.mark.parametrize(("axis", "kernels"), [(0, 1), (1, 2)])
def test_a_window_fuses_into_a_gather_of_rows_but_not_of_elements(axis, kernels):
    def f(x):
        pooled = jax.lax.reduce_window(x, 0.0, jax.lax.add, (1, 3), (1, 1), "SAME")
        return jnp.take(pooled, np.arange(64) * 7 % 64, axis, mode="clip")

    assert len(fusions(fused(lowered(f, (64, 64))))) == kernels


def test_a_formula_with_shared_terms_stays_out_of_a_scatter_of_elements():
    def f(x, base):
        for _ in range(12):
            x = x * x + x
        return base.at[np.arange(400) * 7 % 300].add(x)

    assert count(Op.FMA, fusions(fused(lowered(f, (400,), (300,))))[-1].attrs["calls"]) == 0


def test_costly_work_is_not_duplicated_under_a_broadcast():
    kernels = fusions(fused(lowered(lambda x, b: x + jnp.exp(b), (300, 70), (70,))))
    assert [count(Op.EXPONENTIAL, kernel.attrs["calls"]) for kernel in kernels] == [1, 0]


def test_softmax_is_one_pass_with_one_exponential():
    module = lowered(jax.nn.softmax, (512, 300))
    (kernel,) = fusions(program := fused(module))
    assert (kernel.attrs["kind"], kernel.attrs["rows"]) == (FusionKind.ROW_PIPELINE, 512)
    assert count(Op.EXPONENTIAL, program) == 1
    assert plan_of(module).scratch_bytes == 0


def test_a_sum_down_columns_is_no_stage_of_a_row_pipeline():
    module = lowered(lambda x: x - x.sum(0), (512, 300))
    assert not any(kernel.attrs["kind"].is_merged for kernel in fusions(fused(module)))
    check_on_cpu(module)


def test_a_stage_that_reads_a_neighbouring_row_stays_apart():
    def f(x):
        totals = x.sum(1, keepdims=True)
        return x * jnp.roll(totals, 1, 0)

    check_on_cpu(lowered(f, (513, 301)))


def test_sibling_sums_read_their_input_once():
    program = fused(lowered(lambda x: (x.sum(0), (x * x).sum(0)), (200, 70)))
    assert count(Op.REDUCE, program) == 1


def test_attention_needs_memory_linear_in_the_sequence():
    def attend(q, k, v):
        return jax.nn.softmax(q @ k.T) @ v

    short, long = (plan_of(lowered(attend, *[(n, 64)] * 3)).scratch_bytes for n in (1024, 4096))
    assert long <= 4 * short <= 4 * 1024 * 64 * 4 * 2


def test_n_body_stores_no_pairs():
    def forces(x, mass):
        delta = x[None] - x[:, None]
        return (delta * (mass * ((delta**2).sum(-1) + 0.01) ** -1.5)[..., None]).sum(1)

    assert plan_of(lowered(forces, (30000, 3), (30000,))).scratch_bytes < 1 << 20


def test_a_chain_of_stencils_does_not_blow_up():
    def smooth(x):
        for _ in range(40):
            x = x[1:] + x[:-1]
        return x

    module = lowered(smooth, (1000,))
    check_on_cpu(module, [np.random.default_rng(0).random(1000, np.float32)])
    assert len(fusions(fused(module))) >= 8


@pytest.mark.parametrize(
    ("use", "width", "is_fused"),
    [
        (lambda x, i, y: x.at[i].add(jnp.floor(jnp.sqrt(abs(y)) / 0.3)), 2, False),
        (lambda x, i, y: x.at[i].add(jnp.floor(jnp.sqrt(abs(y)) / 0.3)), 64, True),
        (lambda x, i, y: x.at[i].add(2 * y), 2, True),
        (lambda x, i, y: jnp.sort(jnp.floor(jnp.sqrt(abs(y)) / 0.3), 0), 2, False),
    ],
)
def test_costly_work_stays_out_of_a_kernel_that_would_do_it_in_scalars(use, width, is_fused):
    module = hlow.lower(use, jnp.zeros((9, width)), jnp.zeros(300, np.int32), jnp.zeros((300, width)))
    assert any(x.attrs["kind"] is FusionKind.LOOP for x in fusions(fused(module))) != is_fused
    check_on_cpu(module)


def test_a_long_chain_is_split_into_kernels_of_bounded_length():
    def chain(x):
        for i in range(300):
            x = jnp.cos(x) * i
        return x

    counts = [count(Op.COSINE, x.attrs["calls"]) for x in fusions(fused(lowered(chain, ())))]
    assert sum(counts) == 300 and 20 < max(counts) < 60


def levels_of_reshape_and_concatenate(seed, levels):
    def function(x):
        choices = random.Random(seed)
        for level in range(levels):
            parts = choices.choice([2, 2, 4])
            y = jnp.unstack(x.reshape(len(x), -1, parts, 1 << choices.randrange(9)), axis=2)
            mixed = [y[i] + y[i - 1] if (i + level) % 2 else y[i] - y[i - 1] for i in range(parts)]
            x = choices.choice([jnp.stack, jnp.concatenate])(mixed, choices.choice([1, 2])).reshape(x.shape)
        return x

    return lowered(function, (3, 1024))


@pytest.mark.parametrize("seed", range(3))
def test_twice_the_levels_take_at_most_three_times_the_code(seed):
    few, many = (cpu_code(levels_of_reshape_and_concatenate(seed, n)).text.count("\n") for n in (8, 16))
    assert many <= 3 * few
