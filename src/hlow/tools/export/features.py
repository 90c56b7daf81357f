"""The instructions that exported code may use, and its check that the processor has them."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from hlow.ir.dtypes import S32, S64, U32
from hlow.llvm.runtime_functions import RuntimeFunction
from hlow.llvm.target import Target
from hlow.llvm.values import Value

_AVX_STATE, _AVX512_STATE = 0x06, 0xE6  # XCR0's bits for the registers that the system must save
_EAX, _EBX, _ECX = range(3)
_EXTENDED = 0x8000_0000


class _Flag(NamedTuple):
    """Where CPUID reports a feature."""

    leaf: int
    subleaf: int
    register: int
    bit: int
    state: int = 0


_OSXSAVE = _Flag(1, 0, _ECX, 27)  # without it, XGETBV is illegal too
_FLAGS = {
    "sse3": _Flag(1, 0, _ECX, 0),
    "ssse3": _Flag(1, 0, _ECX, 9),
    "sse4.1": _Flag(1, 0, _ECX, 19),
    "sse4.2": _Flag(1, 0, _ECX, 20),
    "popcnt": _Flag(1, 0, _ECX, 23),
    "movbe": _Flag(1, 0, _ECX, 22),
    "lzcnt": _Flag(_EXTENDED + 1, 0, _ECX, 5),
    "bmi": _Flag(7, 0, _EBX, 3),
    "bmi2": _Flag(7, 0, _EBX, 8),
    "gfni": _Flag(7, 0, _ECX, 8),
    "avx": _Flag(1, 0, _ECX, 28, _AVX_STATE),
    "fma": _Flag(1, 0, _ECX, 12, _AVX_STATE),
    "f16c": _Flag(1, 0, _ECX, 29, _AVX_STATE),
    "avx2": _Flag(7, 0, _EBX, 5, _AVX_STATE),
    "avxvnni": _Flag(7, 1, _EAX, 4, _AVX_STATE),
    "avx512f": _Flag(7, 0, _EBX, 16, _AVX512_STATE),
    "avx512dq": _Flag(7, 0, _EBX, 17, _AVX512_STATE),
    "avx512cd": _Flag(7, 0, _EBX, 28, _AVX512_STATE),
    "avx512bw": _Flag(7, 0, _EBX, 30, _AVX512_STATE),
    "avx512vl": _Flag(7, 0, _EBX, 31, _AVX512_STATE),
    "avx512vbmi": _Flag(7, 0, _ECX, 1, _AVX512_STATE),
    "avx512vbmi2": _Flag(7, 0, _ECX, 6, _AVX512_STATE),
    "avx512vnni": _Flag(7, 0, _ECX, 11, _AVX512_STATE),
    "avx512bitalg": _Flag(7, 0, _ECX, 12, _AVX512_STATE),
    "avx512vpopcntdq": _Flag(7, 0, _ECX, 14, _AVX512_STATE),
    "avx512bf16": _Flag(7, 1, _EAX, 5, _AVX512_STATE),
}

# void cpuid(leaf, subleaf, u32 registers[4]). LLVM has no intrinsic for it, and llvmlite assembles only for the host.
_CPUID = (
    "53",  # push rbx
    "89 f8",  # mov eax, edi
    "89 f1",  # mov ecx, esi
    "49 89 d0",  # mov r8, rdx
    "0f a2",  # cpuid
    "41 89 00",  # mov [r8], eax
    "41 89 58 04",  # mov [r8 + 4], ebx
    "41 89 48 08",  # mov [r8 + 8], ecx
    "41 89 50 0c",  # mov [r8 + 12], edx
    "5b",  # pop rbx
    "c3",  # ret
)


def checkable(target: Target) -> Target:
    """The target with only the features that are checked. On AArch64 there are none: NEON is all that kernels use."""
    return dataclasses.replace(target, features=target.features.intersection(_FLAGS))


def attributes(target: Target, features: frozenset[str]) -> str:
    """Holds a function to the architecture's baseline and these features, whatever its processor's name implies."""
    baseline, always = ("x86-64", "sse2") if target.is_x86 else ("generic", "neon")
    listed = ",".join(f"+{name}" for name in [always, *sorted(features)])
    return f'"target-cpu"="{baseline}" "tune-cpu"="{target.processor}" "target-features"="{listed}"'


def has_features(k: RuntimeFunction, features: frozenset[str]) -> Value:
    """Whether the processor that runs this has them all."""
    flags = [_FLAGS[name] for name in sorted(features)]
    leaves = sorted({flag[:2] for flag in [_OSXSAVE, *flags]})
    reports = {leaf: _report(k, *leaf) for leaf in leaves}

    def is_set(flag: _Flag) -> Value:
        return (reports[flag[:2]][flag.register] & 1 << flag.bit).ne(0)

    saved = k.variable(k.word(0))
    with k.when(is_set(_OSXSAVE)):
        saved.set(k.here(S64, 1, k.call_text("i64", "@llvm.x86.xgetbv", k.constant(0, S32))))
    present = [is_set(flag) & (saved.get() & flag.state).eq(flag.state) for flag in flags]
    return k.word(sum(map(k.word, present))).eq(len(flags))


def _report(k: RuntimeFunction, leaf: int, subleaf: int) -> list[Value]:
    """Zeros for a leaf past the processor's last, for which CPUID would give another leaf's bits."""
    last = _cpuid(k, leaf & _EXTENDED, 0)[_EAX]
    return [k.choose(last >= leaf, register, 0) for register in _cpuid(k, leaf, subleaf)]


def _cpuid(k: RuntimeFunction, leaf: int, subleaf: int) -> list[Value]:
    code = bytes.fromhex("".join(_CPUID))
    body = f"[{len(code)} x i8] [{', '.join(f'i8 {byte}' for byte in code)}]"
    heading = f"define internal void @cpuid() nounwind naked noinline prologue {body}"
    k.unit.globals["@cpuid"] = heading + " {\nunreachable\n}"
    registers = k.stack(2)
    k.call(k.address_named("@cpuid"), leaf, subleaf, registers)
    return [k.load(registers + 4 * number, U32) for number in (_EAX, _EBX, _ECX)]
