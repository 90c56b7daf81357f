"""The processor that this process runs on, and others by name."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path

from hlow.errors import ArgumentError
from hlow.llvm.binding import text_from
from hlow.llvm.target import Target, describe_cpu
from hlow.system.resources import usable_threads

_USUAL_CORES = 8
_V1 = frozenset({"64bit", "cmov", "cx8", "sse", "sse2"})
_V2 = _V1 | {"cx16", "popcnt", "sse3", "ssse3", "sse4.1", "sse4.2"}
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_ICE_LAKE = _V4 | {"avx512vnni", "avx512vbmi", "avx512vbmi2", "avx512bitalg", "avx512vpopcntdq", "gfni"}

# LLVM cannot be asked what a processor has, and aborts on a name that it does not know.
_X86 = {
    "x86-64": _V1,
    **dict.fromkeys(("x86-64-v2", "nehalem"), _V2),
    "sandybridge": _V2 | {"avx"},
    **dict.fromkeys(("x86-64-v3", "haswell", "broadwell", "skylake", "znver1", "znver2", "znver3"), _V3),
    "alderlake": _V3 | {"avxvnni", "gfni"},
    **dict.fromkeys(("x86-64-v4", "skylake-avx512"), _V4),
    "cascadelake": _V4 | {"avx512vnni"},
    "icelake-server": _ICE_LAKE,
    **dict.fromkeys(("sapphirerapids", "znver4", "znver5"), _ICE_LAKE | {"avx512bf16"}),
}
_ARM = {
    **dict.fromkeys(("generic", "cortex-a72"), frozenset({"neon"})),
    **dict.fromkeys(("neoverse-n1", "apple-m1", "apple-m2"), frozenset({"neon"})),
}


@functools.cache
def host_target(cpu: str = "") -> Target:
    """This machine; or, given LLVM's name for a processor of the same architecture, that one."""
    triple, own_name = text_from("GetProcessTriple"), text_from("GetHostCPUName")
    if cpu in ("", own_name):
        features = frozenset(name for name, is_present in host_features().items() if is_present)
        return describe_cpu(triple, own_name, features, cores=usable_threads(), **_cache_sizes())
    known = _X86 if triple.startswith("x86_64") else _ARM
    if cpu not in known:
        raise ArgumentError(f"option cpu must be one of {', '.join(known)}, not {cpu!r}")
    return describe_cpu(triple, cpu, known[cpu], cores=usable_threads(), **_cache_sizes())


def named_target(cpu: str = "", triple: str = "", others: Iterable[str] = ()) -> Target:
    """A processor of either architecture, as it is on any machine; with no name and no triple, this machine.

    `others` are names that the caller knows, for an error to list.
    """
    if not triple and cpu in ("", host_target().processor):
        return host_target()
    triple = triple or ("aarch64" if cpu in _ARM else "x86_64") + "-unknown-linux-gnu"
    known = {"x86_64": _X86, "aarch64": _ARM}.get(triple.partition("-")[0])
    if known is None:
        raise ArgumentError(f"a triple starts with x86_64- or aarch64-, unlike {triple!r}")
    if (cpu := cpu or next(iter(known))) not in known:
        names = [*_X86, *_ARM, *others] if others else known
        raise ArgumentError(f"the processor must be one of {', '.join(names)}, not {cpu!r}")
    return describe_cpu(triple, cpu, known[cpu], cores=_USUAL_CORES)


@functools.cache
def host_features() -> dict[str, bool]:
    """For each feature that LLVM can test for, whether this machine has it."""
    # Not every system can tell; the processor's name then speaks for it.
    return {each[1:]: each[0] == "+" for each in text_from("GetHostCPUFeatures").split(",") if each}


@functools.cache
def _cache_sizes() -> dict[str, int]:
    """The data caches that the system reports. The others keep the Target's defaults."""
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = ((cache / name).read_text().strip() for name in ("level", "type", "size"))
            if level in ("1", "2") and kind != "Instruction" and int(size[:-1]) > 0:
                sizes[f"l{level}_bytes"] = int(size[:-1]) << {"K": 10, "M": 20}[size[-1]]
        except (OSError, ValueError, KeyError):
            continue
    return sizes
