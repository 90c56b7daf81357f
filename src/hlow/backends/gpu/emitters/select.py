"""Emitter selection: a fusion's kind or hero picks its emitter. In XLA: GetFusionEmitter."""

from __future__ import annotations

from hlow.analysis.arrays import steps_of
from hlow.analysis.heroes import hero_of, long_reduction_of
from hlow.backends.gpu.dialects.thread import PARAMETER_BYTES
from hlow.backends.gpu.emitters import (
    gemm,
    loop,
    random_state,
    scan,
    scatter,
    select_and_scatter,
    slices,
    sort,
    stages,
    transpose,
)
from hlow.backends.gpu.emitters import reduction as reduce
from hlow.backends.gpu.emitters.strategy import Job, Strategy
from hlow.backends.gpu.targets import Gpu
from hlow.errors import UnsupportedError
from hlow.ir import Computation, Node, Op, build
from hlow.ir.fusions import FusionKind
from hlow.options import Options

_BY_HERO = {
    Op.CONVOLUTION: gemm.strategy,
    Op.CUMULATIVE: scan.strategy,
    Op.DOT: gemm.strategy,
    Op.DYNAMIC_UPDATE_SLICE: slices.update_strategy,
    Op.SCATTER: scatter.strategy,
    Op.SELECT_AND_SCATTER: select_and_scatter.strategy,
    Op.SORT: sort.strategy,
    Op.TOPK: sort.strategy,
}


def computation_of(node: Node) -> Computation:
    """What a kernel computes, for a fusion or for the one instruction that is a kernel by itself."""
    if node.op is Op.RNG_GET_AND_UPDATE_STATE:
        return Computation("random", [], build.tuple_of([node]))
    fusion: Computation = node.attrs["calls"]
    return fusion


def strategy_for(node: Node, target: Gpu, options: Options) -> Strategy:
    if node.op is Op.RNG_GET_AND_UPDATE_STATE:
        return random_state.strategy(node)
    job = Job(node.attrs["calls"], target, options)
    strategy = _chosen(job, node.attrs["kind"], node.attrs["rows"])
    arrays = len(job.fusion.parameters) + len(job.fusion.results) + len(strategy.scratch)
    most = PARAMETER_BYTES // 8 - 1  # one word is left for a phase's numbers
    if arrays > most:
        message = f"a GPU kernel can take at most {most} arrays, and this instruction's {strategy.name} needs {arrays}"
        raise UnsupportedError(message, node.span)
    return strategy


def _chosen(job: Job, kind: FusionKind, rows: int) -> Strategy:
    if kind is FusionKind.HORIZONTAL:
        members = [strategy_for(x, job.target, job.options) for x in steps_of(job.fusion)]
        return stages.horizontal_strategy(job, members)
    if kind is FusionKind.SLICES:
        return slices.slices_strategy(job)
    if kind is FusionKind.ROW_PIPELINE:
        return stages.pipeline_strategy(job, rows)
    if hero := hero_of(job.fusion):
        return _BY_HERO[hero.op](job, hero)
    if reduction := long_reduction_of(job.fusion):
        return reduce.strategy(job, reduction, is_transposed=kind is FusionKind.TRANSPOSED_OUTPUT)
    return transpose.strategy(job) or loop.strategy(job)
