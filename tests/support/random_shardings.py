"""Give random programs random shardings, partition them, and compare them with one device.

PYTHONPATH=tests python -m support.random_shardings --count 2000 [--seed 0] [--device interpreter]
"""

import argparse
import math
import random
from dataclasses import replace

import numpy as np
from support.fuzz import mismatch
from support.random_programs import random_program

import hlow
from hlow.frontends.shardings import constrained
from hlow.interpreter import evaluate
from hlow.ir import Computation, Op, Partitioning, Shape, build
from hlow.ir.rewrite import rebuild
from hlow.ir.sharding import WHOLE, MeshAxis, Sharding
from hlow.ir.trees import flatten
from hlow.passes.sharding.spmd.partitioner import partition

MESHES = [(2,), (3,), (4,), (2, 2), (2, 3), (2, 2, 2)]


def mesh_axes(sizes, order=None):
    places = np.unravel_index(order or range(math.prod(sizes)), sizes)
    return [MeshAxis(each.tolist()) for each in places]


def random_sharding(choices, mesh, shape, *, even=False, may_be_partial=False):
    """Now and then it is on another mesh: the same devices, in another shape or order."""
    count = math.prod(mesh)
    if choices.randrange(8) == 7:
        axes = mesh_axes(choices.sample(mesh, len(mesh)), choices.choice([None, choices.sample(range(count), count)]))
    else:
        axes = mesh_axes(mesh)
    sharding = Sharding.replicated(shape.rank)
    for axis in choices.sample(axes, len(axes)):
        d = choices.randrange(shape.rank + 1)
        if d < shape.rank and not (even and shape.dims[d] % (sharding.dims[d].size * axis.size)):
            sharding = sharding.with_dim(d, sharding.dims[d] * axis)
        elif may_be_partial and choices.randrange(2):
            sharding = sharding._replace(unreduced=sharding.unreduced * axis)
    return sharding


def with_random_shardings(choices, module):
    mesh, share = choices.choice(MESHES), choices.choice([0, 0.3, 1])

    def constrain(old, node):
        if not isinstance(node.type, Shape) or not node.dims or old.op is Op.PARAMETER or choices.random() >= share:
            return node
        is_exact = node.dtype.is_integer and node.dtype.bits >= 8  # so partial sums pass through it unchanged
        return constrained(node, random_sharding(choices, mesh, node.shape, may_be_partial=is_exact))

    inner = rebuild(module.entry, constrain, into=[Op.WHILE, Op.CONDITIONAL, Op.CALL])
    given = {x: constrained(x, random_sharding(choices, mesh, x.shape), is_kept=True) for x in inner.parameters}
    entry = Computation("main", inner.parameters, build.substitute(inner, given)[inner.root], given.values())
    return replace(module, entry=entry, partitioning=Partitioning(1, math.prod(mesh), is_automatic=True))


def _window(sharding, dims, partition):
    sizes = sharding.shard_dims(dims)
    starts = [axis.positions[partition] * n if axis else 0 for axis, n in zip(sharding.dims, sizes)]
    return tuple(slice(start, start + n) for start, n in zip(starts, sizes))


def shard_of(array, sharding, partition):
    """Its padding is all ones: NaN, or -1."""
    shard = np.empty(sharding.shard_dims(array.shape), array.dtype)
    if hlow.ir.DType.of(array.dtype).bits >= 8:
        shard.reshape(-1).view(np.uint8)[...] = 255
    else:
        shard[...] = 1
    part = array[_window(sharding, array.shape, partition)]
    shard[tuple(map(slice, np.shape(part)))] = part
    return shard


def difference(program, module, device="interpreter"):
    """How the results of the partitioned `module` differ from the program's on one device, or None."""
    wanted, local = flatten(evaluate(program.module.entry, program.arguments)), partition(module)
    _, count, _, inputs, outputs = local.partitioning
    arguments = [[shard_of(x, each, p) for x, each in zip(program.arguments, inputs)] for p in range(count)]
    run = hlow.compile(local, device, replicas=count, cache=False, matmul_precision="highest")
    results = run.run_replicas(arguments)
    for p in range(count):
        found = [_summed([each[i] for each in results], sharding, p) for i, sharding in enumerate(outputs)]
        parts = [np.asarray(x[_window(each, x.shape, p)]) for x, each in zip(map(np.asarray, wanted), outputs)]
        if wrong := mismatch(found, parts):
            return f"on partition {p} of {count}, {wrong}"
    return None


def _summed(shards, sharding, partition):
    if sharding.unreduced == WHOLE:
        return shards[partition]
    place = [[axis.positions[p] for axis in sharding.dims if axis] for p in range(len(shards))]
    terms = {sharding.unreduced.positions[p]: x for p, x in enumerate(shards) if place[p] == place[partition]}
    return np.sum(list(terms.values()), 0, dtype=shards[0].dtype)


def case_of(seed):
    choices = random.Random(seed)
    program = random_program(choices, large=False, longest=12)
    return program, with_random_shardings(choices, program.module)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="interpreter")
    options, failures = parser.parse_args(), 0
    for seed in range(options.seed, options.seed + options.count):
        try:
            found = difference(*case_of(seed), options.device)
        except Exception as error:
            found = repr(error)
        if found:
            failures += 1
            print(f"seed {seed}: {found}", flush=True)
    raise SystemExit(f"{failures} of {options.count} failed" if failures else 0)


if __name__ == "__main__":
    main()
