"""The primitive collectives in MPI's terms, for a group in any order and with any number of members on each rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hlow.ir import DType, Op
from hlow.ir.trees import Array
from hlow.passes.sharding.primitives import Collective
from hlow.runtime.collectives.mpi import MPI

_SUMS = {Op.ADD: MPI.SUM, Op.MULTIPLY: MPI.PROD}
_BITS = {Op.AND: MPI.BAND, Op.OR: MPI.BOR, Op.XOR: MPI.BXOR}
_ORDERS = {Op.MAXIMUM: MPI.MAX, Op.MINIMUM: MPI.MIN}
# MPI's maximum of floats loses NaNs, and some MPIs compare unsigned numbers as signed, or saturate short ones.
_REDUCTIONS = {
    **dict.fromkeys((DType.F32, DType.F64), _SUMS),
    **dict.fromkeys((DType.U32, DType.U64), _SUMS | _BITS),
    **dict.fromkeys((DType.S32, DType.S64), _SUMS | _BITS | _ORDERS),
}
_BY_NAME = {op.text: reduction for op, reduction in _REDUCTIONS[DType.S32].items()}

Arrays = Mapping[int, Array]  # of this rank's members, by their places in the group


def reduces(op: Op, dtype: DType) -> bool:
    return op in _REDUCTIONS.get(dtype, ())


@dataclass
class Transfers:
    """One thread does a collective for all of its rank's members."""

    comm: Any
    owners: Sequence[int]  # the rank in `comm` of each member

    def run(self, collective: Collective, operands: Arrays, results: Arrays) -> None:
        if collective.kind != "all-reduce":
            operands, results = ({i: x.view(np.uint8) for i, x in each.items()} for each in (operands, results))
        if collective.kind == "all-to-all":
            return self._all_to_all(operands, results)
        if collective.kind == "permute":
            pairs = [((place - 1) % len(self.owners), place) for place in range(len(self.owners))]
            return self._send(pairs, lambda source, _: operands[source], lambda _, target: results[target])
        result, *copies = results.values()
        if collective.kind == "all-reduce":
            self._all_reduce(operands, result, _BY_NAME[collective.reducer])
        elif collective.kind == "all-gather":
            self._all_gather(operands, result)
        else:
            if 0 in operands:
                result[:] = operands[0]
            self.comm.Bcast(result, self.owners[0])
        for copy in copies:
            copy[:] = result

    def _all_reduce(self, operands: Arrays, result: Array, op: Any) -> None:
        """`result` is the first member's, and may be its operand too."""
        first, *others = operands.values()
        if others:
            result[:] = first
            for other in others:
                op.Reduce_local(other, result)
        self.comm.Allreduce(MPI.IN_PLACE if others or np.may_share_memory(first, result) else first, result, op)

    def _all_gather(self, operands: Arrays, result: Array) -> None:
        order = sorted(range(len(self.owners)), key=self.owners.__getitem__)  # MPI's
        rows = result.reshape(len(order), -1)
        gathered = rows if order == sorted(order) else np.empty_like(rows)
        for place, operand in operands.items():
            gathered[order.index(place)] = operand
        counts = [count * rows.shape[1] for _, count in sorted(Counter(self.owners).items())]
        if len(set(counts)) == 1:
            self.comm.Allgather(MPI.IN_PLACE, gathered)
        else:
            self.comm.Allgatherv(MPI.IN_PLACE, (gathered, counts))
        if gathered is not rows:
            rows[order] = gathered

    def _all_to_all(self, operands: Arrays, results: Arrays) -> None:
        count = len(self.owners)
        if list(self.owners) == list(range(count)):
            self.comm.Alltoall(*operands.values(), *results.values())
            return
        leaving = [(own, other) for own in operands for other in range(count)]
        self._send(
            sorted({*leaving, *(pair[::-1] for pair in leaving)}),
            lambda source, target: operands[source].reshape(count, -1)[target],
            lambda source, target: results[target].reshape(count, -1)[source],
        )

    def _send(
        self, pairs: Iterable[tuple[int, int]], sent: Callable[[int, int], Array], kept: Callable[[int, int], Array]
    ) -> None:
        """A message from each source to its target. Two ranks' messages match because both list them in one order."""
        requests, me = [], self.comm.rank
        for source, target in pairs:
            sender, receiver = self.owners[source], self.owners[target]
            if sender == receiver == me:
                kept(source, target)[:] = sent(source, target)
            elif receiver == me:
                requests.append(self.comm.Irecv(kept(source, target), sender))
            elif sender == me:
                requests.append(self.comm.Isend(sent(source, target), receiver))
        MPI.Request.Waitall(requests)
