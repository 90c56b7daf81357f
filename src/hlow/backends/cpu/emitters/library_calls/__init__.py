"""Library calls on a CPU: generated kernels for FFTs and the commonest solvers, and LAPACK for the rest."""

from __future__ import annotations

from hlow.backends.cpu.emitters.library_calls import fft, lapack, small, triangular
from hlow.backends.cpu.emitters.strategy import Job, Strategy
from hlow.ir import Node
from hlow.ir.library_calls import SHORT_FFT, LibraryCall


def strategy(job: Job, hero: Node) -> Strategy:
    if hero.attrs["name"] == SHORT_FFT:
        return fft.strategy(hero, job.target)
    call = LibraryCall.of(hero)
    own = small.strategy(hero, call, job.target) or triangular.strategy(hero, call, job.target)
    return own or lapack.strategy(hero, call)
