"""The bytes that each device receives in a sharded transformer's training step, in hlow's plan and in XLA:CPU's.

    python benchmarks/collective_bytes.py [--layers 2]

Nothing is run or timed. Both compilers' partitioned HLO is counted by one function, the one behind `explain`.
"""

import argparse
import os

os.environ["JAX_PLATFORMS"] = "hlow,cpu"

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hlow
from hlow.tools.inspection.communication import communication_in

BATCH, LENGTH, WIDTH, HEADS, HIDDEN, WORDS = 16, 128, 256, 8, 1024, 4096
DEVICES = 8
# The sizes of the mesh's axes, and the axis that splits each logical one.
PLANS = {
    "data parallel": ((8, 1), {"batch": "x"}),
    "fully sharded": ((8, 1), {"batch": "x", "width": "x"}),
    "tensor parallel": ((1, 8), {"heads": "y", "hidden": "y", "words": "y"}),
    "data and tensor": ((2, 4), {"batch": "x", "heads": "y", "hidden": "y", "words": "y"}),
    "fully sharded and tensor": ((4, 2), {"batch": "x", "width": "x", "heads": "y", "hidden": "y", "words": "y"}),
    "data and sequence": ((2, 4), {"batch": "x", "length": "y"}),
}
SIZES = {
    "batch": BATCH,
    "length": LENGTH,
    "width": WIDTH,
    "heads": HEADS,
    "head": WIDTH // HEADS,
    "hidden": HIDDEN,
    "words": WORDS,
}
LAYER = dict.fromkeys("qkv", "width heads head") | {
    "o": "heads head width",
    "up": "width hidden",
    "down": "hidden width",
}


def normalised(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def loss(weights, words, constrain):
    x = constrain(weights["embedding"][words])
    for layer in weights["layers"]:
        q, k, v = (jnp.einsum("blw,whd->blhd", normalised(x), layer[name]) for name in "qkv")
        scores = jnp.where(jnp.tri(LENGTH, dtype=bool), jnp.einsum("bqhd,bkhd->bhqk", q, k), -1e9)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)
        x = constrain(x + jnp.einsum("blhd,hdw->blw", mixed, layer["o"]))
        x = constrain(x + jax.nn.gelu(normalised(x) @ layer["up"]) @ layer["down"])
    chances = jax.nn.log_softmax(normalised(x) @ weights["embedding"].T)
    return -jnp.take_along_axis(chances, jnp.roll(words, -1, 1)[..., None], -1).mean()


def compiled(platform, plan, layers):
    sizes, split = PLANS[plan]
    mesh = Mesh(np.reshape(jax.devices(platform), sizes), ("x", "y"))

    def sharding(names):
        return NamedSharding(mesh, P(*map(split.get, names.split())))

    def array(names, dtype=np.float32):
        return jax.ShapeDtypeStruct([SIZES[name] for name in names.split()], dtype, sharding=sharding(names))

    def step(weights, words):
        slopes = jax.grad(loss)(weights, words, lambda x: jax.lax.with_sharding_constraint(x, sharding("batch length")))
        return jax.tree.map(lambda weight, slope: weight - 0.01 * slope, weights, slopes)

    weights = {"embedding": array("words width"), "layers": [jax.tree.map(array, LAYER)] * layers}
    kept = jax.tree.map(lambda x: x.sharding, weights)
    return jax.jit(step, out_shardings=kept).lower(weights, array("batch length", np.int32)).compile()


def measures(program):
    """Bytes received, collectives, and a device's peak memory."""
    module, memory = hlow.parse(program.as_text(), seed=0), program.memory_analysis()
    moves = communication_in(module, module.partitioning)
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return sum(x.bytes for x in moves), len(moves), peak, sum(x.reason.startswith("last resort") for x in moves)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--match", default="")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", DEVICES)
    print(f"{'':26}{'MB received':>24}{'MB at the peak':>20}{'last':>9}")
    print(f"{'plan':26}{'XLA':>8}{'hlow':>8}{'ratio':>8}{'XLA':>12}{'hlow':>8}{'resorts':>9}")
    for plan in (plan for plan in PLANS if options.match in plan):
        theirs, ours = (measures(compiled(platform, plan, options.layers)) for platform in ("cpu", "hlow"))
        received = f"{theirs[0] / 1e6:8.2f}{ours[0] / 1e6:8.2f}{ours[0] / theirs[0]:8.2f}"
        print(f"{plan:26}{received}{theirs[2] / 1e6:12.1f}{ours[2] / 1e6:8.1f}{ours[3]:9}", flush=True)


if __name__ == "__main__":
    main()
