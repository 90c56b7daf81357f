"""The decomposition of each op that few programs have."""

from __future__ import annotations

from hlow.decompositions import casts, collectives, random
from hlow.ir import Op
from hlow.ir.rewrite import Rule
from hlow.passes.expanders import batch_norm, loops

DECOMPOSITIONS: dict[Op, Rule] = {
    Op.BATCH_NORM_GRAD: batch_norm.grad,
    Op.BATCH_NORM_INFERENCE: batch_norm.inference,
    Op.BATCH_NORM_TRAINING: batch_norm.training,
    Op.MAP: loops.mapped,
    Op.RNG: random.rng,
    Op.RNG_BIT_GENERATOR: random.rng_bit_generator,
    Op.SCAN: loops.scan,
    Op.STOCHASTIC_CONVERT: casts.stochastic_convert,
    **dict.fromkeys(collectives.COLLECTIVES, collectives.alone),
}
