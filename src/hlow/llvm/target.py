"""What the passes and the emitters need to know about a processor. In XLA: TargetMachineFeatures."""

from __future__ import annotations

from dataclasses import dataclass, replace

from hlow.ir.cached import cached
from hlow.ir.dtypes import DType

KIB = 1024


@dataclass(frozen=True, kw_only=True)
class Target:
    triple: str
    processor: str  # LLVM's name for it
    features: frozenset[str] = frozenset()  # LLVM's names, with no sign
    is_gpu: bool = False
    vector_bytes: int = 0  # 0 where a thread works on scalars
    vector_registers: int = 0
    has_fma: bool = True
    converts_f16: bool = True
    l1_bytes: int = 32 * KIB
    l2_bytes: int = 512 * KIB
    cores: int = 1  # how finely work is cut may follow this, where that cannot change a result

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @cached
    def key(self) -> str:
        """All that it says, the same in every process."""
        return repr(replace(self, features=frozenset())) + repr(sorted(self.features))

    def lanes(self, dtype: DType) -> int:
        """How many elements of this type fill a register."""
        return max(1, self.vector_bytes // dtype.itemsize)


def describe_cpu(triple: str, processor: str, features: frozenset[str], **sizes: int) -> Target:
    """An x86-64 or AArch64 processor. `sizes` may give `l1_bytes`, `l2_bytes` and `cores`."""
    is_x86 = triple.startswith("x86_64")
    if "avx512bw" in features:
        vector_bytes = 64
    elif "avx2" in features:
        vector_bytes = 32
    else:
        vector_bytes = 16
    return Target(
        triple=triple,
        processor=processor,
        features=features,
        vector_bytes=vector_bytes,
        vector_registers=16 if is_x86 and vector_bytes < 64 else 32,
        has_fma=not is_x86 or "fma" in features,
        converts_f16=not is_x86 or "f16c" in features,
        **sizes,  # type: ignore[arg-type]
    )
