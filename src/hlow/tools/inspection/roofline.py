"""This machine's roofline: its peak bandwidth and FLOP rate, found by timing two of hlow's own kernels."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hlow.driver import Build, Input
from hlow.ir import DType, Module, Node, Op, Shape, build, make
from hlow.options import Options
from hlow.runtime.host import Host

_STREAMED = Shape(DType.F32, [1 << 24])  # with its result, more than most caches hold
_SQUARES = [Shape(DType.F32, [n, n]) for n in (384, 1152)]  # for few cores and for many
_MOST_RUNS = 50
_ENOUGH_SECONDS = 0.25


class Roofline(NamedTuple):
    bytes_per_second: float  # to and from main memory
    flops_per_second: float  # in f32


def measure_roofline(options: Options) -> Roofline:
    return _measured(Options(threads=options.threads, cpu=options.cpu, cache=options.cache))


@functools.cache
def _measured(options: Options) -> Roofline:
    def seconds(shape: Shape, function: Callable[[Node], Node]) -> float:
        entry = build.trace("limit", [shape], lambda x: [function(x)])
        run = Build(Input.of(Module("limit", entry)), options, Host("cpu")).load().run
        x = np.ones(shape.dims, np.float32)
        return quickest(lambda: timed(run, x))

    def square(x: Node) -> Node:
        return make(Op.DOT, x, x, shape=x.shape, lhs_contracting_dims=(1,), rhs_contracting_dims=(0,))

    bandwidth = 2 * _STREAMED.nbytes / seconds(_STREAMED, lambda x: x + 1)
    return Roofline(bandwidth, max(2 * shape.dims[0] ** 3 / seconds(shape, square) for shape in _SQUARES))


def quickest(call: Callable[[], float]) -> float:
    """The best of several runs of something that times itself. The first warms it up."""
    times, deadline = [call(), call()], time.perf_counter() + _ENOUGH_SECONDS
    while len(times) < _MOST_RUNS and time.perf_counter() < deadline:
        times.append(call())
    return min(times)


def timed(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start
