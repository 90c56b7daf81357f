"""Large copies and fills, as parallel kernels. In XLA: CopyThunk."""

from __future__ import annotations

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.kernels import PhaseFunction
from hlow.backends.cpu.emitters.strategy import Phase
from hlow.buffers.thunks import Copy, Fill
from hlow.ir import DType
from hlow.llvm.builder import Kernel, Unit
from hlow.llvm.pointers import Pointer

_WORDS = 16  # stored at a time


def copy_function(unit: Unit, thunk: Copy | Fill) -> PhaseFunction:
    """Its arguments are the thunk's slices, and its units are bytes."""

    def define(k: Kernel) -> None:
        arguments, begin, end = Pointer.parameter(k, readonly=True), k.parameter(DType.S64), k.parameter(DType.S64)
        Pointer.parameter(k)
        first = arguments.load_pointer(0)
        if isinstance(thunk, Copy):
            arguments.load_pointer(1).at(begin).copy_from(first.at(begin), end - begin)
        elif thunk.pattern == 0:
            first.at(begin).zero(end - begin)
        else:
            middle = end - (end - begin) % (4 * _WORDS)
            for start, stop, lanes in ((begin, middle, _WORDS), (middle, end, 1)):
                with k.loop(start, stop, 4 * lanes) as offset:
                    first.at(offset).store(k.constant(thunk.pattern, DType.U32, lanes))

    symbol = unit.outline("copy" if isinstance(thunk, Copy) else f"fill{thunk.pattern}", define)
    return PhaseFunction(
        symbol, Phase(lambda _: None, thunk.destination.nbytes, tuning.COPY_COST_PER_BYTE, multiple=4 * _WORDS)
    )
