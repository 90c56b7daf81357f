"""Library calls on a CPU: generated kernels for FFTs and the commonest solvers, and LAPACK for the rest.

Each emitter is imported when it is first needed, since few programs need more than one or two.
"""

from __future__ import annotations

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.strategy import Job, Strategy
from hlow.ir import Node
from hlow.ir.library_calls import SHORT_FFT, LibraryCall


def strategy(job: Job, hero: Node) -> Strategy:
    if hero.attrs["name"] == SHORT_FFT:
        from hlow.backends.cpu.emitters.library_calls import fft

        return fft.strategy(hero, job.target)
    call = LibraryCall.of(hero)
    if _is_orthogonal_batch(call):
        from hlow.backends.cpu.emitters.library_calls import orthogonal

        return orthogonal.strategy(hero, call, job.target)
    from hlow.backends.cpu.emitters.library_calls import lapack, small, triangular

    own = small.strategy(hero, call, job.target) or triangular.strategy(hero, call, job.target)
    if not own and call.name == "lu" and _suits_blocks(call):
        from hlow.backends.cpu.emitters.library_calls import lu

        return lu.strategy(hero, call, job.target)
    return own or lapack.strategy(hero, call)


def _suits_blocks(call: LibraryCall) -> bool:
    return not call.dtype.is_complex and call.sizes["m"] == call.sizes["n"] <= tuning.LU_LARGEST


def _is_orthogonal_batch(call: LibraryCall) -> bool:
    if call.name not in ("qr", "householder_product", "eigh", "svd") or call.batch == 1:
        return False
    largest = max(item.nbytes for item in (call.operands | call.results).values())
    return largest <= (tuning.SOLVER_MOST_LANE_BYTES if call.batch >= 4 else tuning.SOLVER_MOST_LANE_BYTES // 8)
