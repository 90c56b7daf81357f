"""Live ranges: until which step of a schedule each value is needed. In XLA: HloLiveRange."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlow.analysis.arrays import HloValue, stored_value
from hlow.buffers.stacking import stacked_state
from hlow.ir import Node, Op


class LiveRanges:
    def __init__(self, steps: Sequence[Node], results: Sequence[HloValue]) -> None:
        self.steps = steps
        self.operands = {step: [stored_value(x) for x in step.operands] for step in steps}
        # The numbers of the operands that a loop does not read.
        self.unset = {step: stacked_state(step) for step in steps if step.op is Op.LOOP}
        self.last_use: dict[HloValue, float] = {}  # for each value that is read, the number of the last step to do so
        for i, (step, operands) in enumerate(self.operands.items()):
            unset = self.unset.get(step, ())
            self.last_use.update({x: i for number, x in enumerate(operands) if number not in unset})
        self.last_use |= dict.fromkeys(results, math.inf)
