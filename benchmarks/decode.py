"""How fast a decode step of SmolLM2-135M's shape reads its weights, against a loop that only reads memory.

python benchmarks/decode.py
"""

import ctypes
import runpy
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from limits import POOL, THREADS, best_rates
from targets import exit_status, hold

from hlow.ir import DType
from hlow.llvm.builder import Kernel, Unit
from hlow.llvm.linker import link
from hlow.llvm.pointers import Pointer
from hlow.llvm.processors import host_target

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "smollm.py"))
LAYERS, WIDTH, HIDDEN, GROUPS, HEAD, VOCABULARY, CONTEXT = 30, 576, 1536, 3, 64, 49152, 128
LAYER = {
    **{f"self_attn.{part}_proj": (WIDTH, WIDTH) for part in "qo"},
    **{f"self_attn.{part}_proj": (GROUPS * HEAD, WIDTH) for part in "kv"},
    **{f"mlp.{part}_proj": (HIDDEN, WIDTH) for part in ("gate", "up")},
    "mlp.down_proj": (WIDTH, HIDDEN),
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
}
SHAPES = {f"model.layers.{i}.{name}.weight": dims for i in range(LAYERS) for name, dims in LAYER.items()}
SHAPES |= {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "model.norm.weight": (WIDTH,)}


def only_reads(nbytes):
    target, words = host_target(), nbytes // THREADS // 1024 * 256
    k, lanes = Kernel(Unit(target), "read"), 2 * target.lanes(DType.U32)
    memory = Pointer.parameter(k)
    total = k.variable(k.constant(0, DType.U32, lanes))
    with k.loop(0, words, lanes) as i:
        total.set(total.get() | memory.at(i, DType.U32).load(DType.U32, lanes))
    memory.store(total.get())
    k.finish(prefix="")
    library, arrays = link(k.unit.text(), target, ["read"]), np.ones((THREADS, words), np.uint32)

    def call():
        read = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("read"))
        list(POOL.map(read, [row.ctypes.data for row in arrays]))

    return arrays.nbytes, call


def decoding(dtype):
    numbers = np.random.default_rng(0).normal(0, 0.04, 9973).astype(np.float32)
    made = {dims: EXAMPLE["stored"](np.resize(numbers, dims), dtype) for dims in set(SHAPES.values())}
    weights = {name: jax.tree.map(jnp.array, made[dims]) for name, dims in SHAPES.items()}
    caches = [tuple(jnp.zeros((GROUPS, CONTEXT, HEAD)) for _ in "kv") for _ in range(LAYERS)]

    def call():
        token, caches[:] = EXAMPLE["likeliest_token"](weights, caches, np.ones(1, np.int32), CONTEXT // 2, 100_000)
        token.block_until_ready()

    call()
    return sum(x.nbytes for x in jax.tree.leaves(weights)), call


def main():
    jax.config.update("jax_platforms", "hlow")
    for name, dtype in EXAMPLE["STORAGE"].items():
        nbytes, call = decoding(dtype)
        rate, limit = best_rates((nbytes, call), only_reads(nbytes), rounds=30)
        speed = f"{rate * 1e9 / nbytes:.0f} tokens a second"
        hold(rate >= 0.85 * limit, f"{name}: {rate:.1f} of {limit:.1f} GB/s, {rate / limit:.0%}; {speed}")
    return exit_status()


if __name__ == "__main__":
    sys.exit(main())
