"""One program with every kind of kernel, on processors other than this one."""

import dataclasses
import platform

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.pipeline import check_on_cpu, cpu_code

import hlow
from hlow.backends.cpu import backend
from hlow.llvm.machine_code import emit_assembly
from hlow.llvm.processors import host_target
from hlow.llvm.target import describe_cpu


def exact_kernels(x, w, i):
    image = x.reshape(2, 15, 10, 37)
    convolved = lax.conv_general_dilated(
        image, w[:, :20].reshape(1, 1, 37, 20), (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
    )
    return (
        jnp.maximum(x @ w, 0).T,
        (x.astype(jnp.bfloat16) * 2).sum(0),
        jnp.argmax(x, 1),
        jnp.cumsum(x, 1),
        jnp.sort(x[i], 0),
        lax.top_k(x, 3),
        w.at[i].add(1, mode="drop"),
        convolved,
        lax.fori_loop(0, 20, lambda _, v: jnp.roll(v, 1) + 1, w[0]),
    )


def with_int8(x, w, i):
    """This dot uses an instruction that exists only at the real width."""
    return exact_kernels(x, w, i), jnp.matmul(x.astype(np.int8), w.astype(np.int8), preferred_element_type=np.int32)


def every_kernel(x, w, i):
    rounded = jax.nn.softmax(jnp.sin(x) ** 1.7), jnp.fft.rfft(x), jnp.linalg.cholesky(w @ w.T), x.astype(np.float16)
    return with_int8(x, w, i), rounded


SHAPES = [jax.ShapeDtypeStruct(*each) for each in [((300, 37), "float32"), ((37, 70), "float32"), ((50,), "int32")]]


@pytest.mark.parametrize(
    ("triple", "processor", "features", "instruction"),
    [
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "neon", "fmla"),
        ("arm64-apple-macosx13.0.0", "apple-m1", "neon", "fmla"),
        ("x86_64-unknown-linux-gnu", "znver5", "avx2 fma f16c avx512f avx512bw avx512dq avx512vl avx512vnni", "zmm"),
    ],
)
def test_it_compiles_for(triple, processor, features, instruction):
    target = describe_cpu(triple, processor, frozenset(features.split()))
    code = cpu_code(hlow.lower(every_kernel, *SHAPES), target=target)
    assert instruction in emit_assembly(code.text, target)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 processors")
@pytest.mark.parametrize("processor", ["haswell", "x86-64"])
def test_it_is_right_when_forced_to(processor):
    check_on_cpu(hlow.lower(with_int8, *SHAPES), cpu=processor)


def test_it_is_right_with_the_widest_vectors(monkeypatch):
    """Where the host's registers are narrower, LLVM splits each vector."""
    wide = dataclasses.replace(host_target(), vector_bytes=64, vector_registers=32)
    monkeypatch.setattr(backend, "host_target", lambda _: wide)
    check_on_cpu(hlow.lower(exact_kernels, *SHAPES))
