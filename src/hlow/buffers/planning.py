"""Making a plan: assign buffers and emit thunks, give scratch its offsets, and prove that nothing overlaps."""

from __future__ import annotations

from collections.abc import Callable, Collection

from hlow.buffers.assignment import assign_entry
from hlow.buffers.checker import check_plan
from hlow.buffers.heap_simulator import lay_out_scratch
from hlow.buffers.thunks import Plan
from hlow.ir import Computation, Node
from hlow.ir.limits import check_memory


def make_plan(entry: Computation, workspace: Callable[[Node], int], donated: Collection[int] = ()) -> Plan:
    """A plan for a fused program. `workspace` says how many bytes of scratch a fusion's kernels need."""
    plan = assign_entry(entry, workspace, donated)
    plan.scratch_bytes = lay_out_scratch(plan.thunks)
    outside = sum(x.nbytes for x in plan.inputs + plan.outputs) + sum(x.nbytes for x in plan.constants)
    check_memory(outside + plan.scratch_bytes)
    check_plan(plan)
    return plan
