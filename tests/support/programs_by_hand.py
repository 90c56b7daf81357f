"""Programs written directly against the native ABI, to test the runtime without the compiler."""

from hlow.backends.cpu.runtime.abi import CpuProgram
from hlow.backends.cpu.runtime.entry import EntryPoint
from hlow.backends.cpu.runtime.loader import LoadedProgram
from hlow.llvm.processors import host_target
from hlow.llvm.runtime_functions import address_of
from hlow.options import Options
from hlow.runtime.host import Host


def builtin_for(run, inputs, outputs, *, scratch_bytes=0, local_bytes=0, **options):
    """`run(k, context, inputs, outputs, scratch)` is a runtime function."""
    words = "ptr %context, ptr %inputs, ptr %outputs, ptr %scratch"
    text = f"""
        define i32 @run({words}) {{
          %status = call i32 inttoptr (i64 {address_of(run)} to ptr)({words})
          ret i32 %status
        }}"""
    program = CpuProgram(text, (), (), (), scratch_bytes, local_bytes, is_parallel=True, is_brief=False)
    return EntryPoint(
        LoadedProgram(program, host_target(), Options(**options), Host("cpu")), inputs, outputs, {}
    ).trusting()
