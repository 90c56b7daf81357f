import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.pipeline import check_on_cpu, fused, fusions, plan_of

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
