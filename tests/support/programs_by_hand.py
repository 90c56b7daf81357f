"""Programs written directly against the native ABI, to test the runtime without the compiler."""

from hlow.backends.cpu.runtime.abi import CpuProgram
from hlow.backends.cpu.runtime.entry import EntryPoint
from hlow.backends.cpu.runtime.loader import LoadedProgram
from hlow.llvm.builder import Unit
from hlow.llvm.processors import host_target
from hlow.llvm.runtime_functions import define
from hlow.options import Options
from hlow.runtime.host import Host


def builtin_for(run, inputs, outputs, *, scratch_bytes=0, local_bytes=0, **options):
    """`run(k, context, inputs, outputs, scratch)` is a runtime function."""
    unit = Unit(host_target())
    symbol = define(unit, run, {})
    text = unit.text().replace(f"@{symbol}(", "@run(")
    program = CpuProgram(text, (), (), (), scratch_bytes, local_bytes, is_parallel=True, is_brief=False)
    return EntryPoint(
        LoadedProgram(program, unit.target, Options(**options), Host("cpu")), inputs, outputs, {}
    ).trusting()
