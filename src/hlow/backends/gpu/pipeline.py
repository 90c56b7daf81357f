"""The GPU's pipeline, top to bottom: passes, buffer assignment and code generation. In XLA: GpuCompiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from hlow.backends.compilation import Compilation
from hlow.backends.gpu.descriptions import ProblemDescription
from hlow.backends.gpu.dialects.thread import Thread
from hlow.backends.gpu.emitters.program import GpuCode
from hlow.backends.gpu.passes.dots import lower_dots
from hlow.backends.gpu.passes.expanders import GPU_EXPANDERS
from hlow.backends.gpu.passes.fusion_merging import merge_fusions
from hlow.backends.gpu.passes.library_calls import suited_to_libraries
from hlow.backends.gpu.passes.offload.rewriter import Offload
from hlow.backends.gpu.targets import Gpu
from hlow.backends.gpu.tuning import FUSION_MAX_OPERANDS, PIPELINE_ROW_BYTES, PIPELINE_SMALL_BYTES
from hlow.ir import Node
from hlow.passes.expanders import expand
from hlow.passes.expanders.split_complex import split_complex
from hlow.passes.fma_contraction import contract_to_fma
from hlow.passes.fusion import fuse
from hlow.passes.fusion.instruction_fusion import FusionPolicy
from hlow.passes.loop_rotation import rotate_loops
from hlow.passes.runner import Pass
from hlow.passes.simplify import simplify
from hlow.passes.sparse_updates import sparsify_updates
from hlow.system.progress import stage


class VendorLibraries(NamedTuple):
    """What the compiler asks of a device's libraries, such as cuBLASLt and cuDNN."""

    accepts: Callable[[ProblemDescription], bool]  # whether they can compute a GEMM or a convolution
    workspace_bytes: Callable[[Node], int] = lambda _: 0  # that a library call needs


def passes(compilation: Compilation, target: Gpu, libraries: VendorLibraries) -> list[Pass]:
    options = compilation.options
    offload = Offload(libraries.accepts, options)
    policy = FusionPolicy(FUSION_MAX_OPERANDS, PIPELINE_ROW_BYTES, small_bytes=PIPELINE_SMALL_BYTES)
    return [
        *compilation.first_passes,
        # While an FFT is still HLO's own op.
        Pass("suit-libraries", suited_to_libraries),
        Pass("expand", lambda x: expand(x, GPU_EXPANDERS)),
        # While complex numbers are whole, as cuBLASLt takes them.
        Pass("offload-complex", offload.rewrite_complex),
        # After the expanders, which may use complex numbers.
        Pass("split-complex", split_complex),
        # Algebraic simplification, constant folding, CSE, DCE and LICM.
        Pass("simplify", simplify, is_idempotent=True),
        # Makes a trip cost what it touches, once CSE has shown which arrays are the same.
        Pass("sparse-updates", lambda x: sparsify_updates(x, flushes_subnormals=options.flush_subnormals)),
        # Before FMAs make two copies of a vmapped loop's test differ.
        Pass("rotate-loops", lambda x: rotate_loops(x, wide_flags=False)),
        # The GEMM rewriter and epilogue fusion, once transposes and constants have settled.
        Pass("offload", offload.rewrite_real),
        # Dot strength reduction, of what no library took.
        Pass("lower-dots", lambda x: lower_dots(x, options)),
        Pass("simplify", simplify, is_idempotent=True),
        # After CSE has merged equal values, and before fusion repeats any.
        Pass("fma-contraction", contract_to_fma),
        Pass("fuse", lambda x: fuse(x, policy)),
        # Horizontal fusion, and others that only save launches.
        Pass("merge-fusions", lambda x: merge_fusions(x, target, options)),
    ]


def generate(
    compilation: Compilation, target: Gpu, libraries: VendorLibraries, dialect: type[Thread] | None = None
) -> GpuCode:
    """`dialect` spells the kernels, in place of the target's own."""
    fused = compilation.run(passes(compilation, target, libraries))
    with stage("emit"):
        return GpuCode(fused, target, compilation.options, compilation.donated, dialect, libraries.workspace_bytes)
