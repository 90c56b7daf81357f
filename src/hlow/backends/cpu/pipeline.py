"""The CPU's pipeline, top to bottom: passes, buffer assignment and code generation. In XLA: CpuCompiler."""

from __future__ import annotations

from hlow.backends.code import Emitted
from hlow.backends.compilation import Compilation
from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.kernels import KernelEmitter
from hlow.backends.cpu.emitters.parallel_loops import ParallelLoop, parallel_loops
from hlow.backends.cpu.emitters.program import Probe, emit_program
from hlow.backends.cpu.emitters.thunks import overwritten_by
from hlow.backends.cpu.emitters.tiers import tight_fusions
from hlow.backends.cpu.passes.expanders import cpu_expanders
from hlow.backends.cpu.runtime.abi import CpuProgram
from hlow.buffers.planning import make_plan
from hlow.buffers.thunks import For, Launch, Plan, Thunk, walk
from hlow.ir import Computation, DType, Op
from hlow.ir.records import dataclass
from hlow.llvm.builder import Unit
from hlow.llvm.incremental import IncrementalUnit
from hlow.llvm.linker import check_runs_here
from hlow.llvm.target import Target
from hlow.options import Options
from hlow.passes.expanders import expand
from hlow.passes.fma_contraction import contract_to_fma
from hlow.passes.fusion import fuse
from hlow.passes.fusion.instruction_fusion import FusionPolicy
from hlow.passes.runner import Pass
from hlow.passes.simplify import simplify
from hlow.system.progress import stage


def passes(compilation: Compilation, target: Target) -> list[Pass]:
    options = compilation.options
    policy = FusionPolicy(
        tuning.FUSION_MOST_OPERANDS,
        tuning.PIPELINE_ROW_BYTES,
        tuning.PIPELINE_LEAST_BYTES,
        pipelines_dots=True,
        lanes=target.lanes(DType.F32),
    )
    return [
        *compilation.first_passes,
        Pass("expand", lambda x: expand(x, cpu_expanders(target))),
        # While the complex arguments and results are still whole.
        Pass("fft-boundary", _interleave_fft_boundaries, needs=[Op.LIBRARY_CALL]),
        # After the expanders, which may use complex numbers.
        Pass("split-complex", _split_complex, needs=[DType.C64, DType.C128]),
        # Algebraic simplification, constant folding, CSE, DCE and LICM.
        Pass("simplify", simplify, is_idempotent=True),
        # Once dead loop state, which may have read them, has gone.
        Pass("unused-vectors", _drop_unused_vectors, needs=[Op.LIBRARY_CALL]),
        # Once loops carry only what changes, and while a dot is still a dot. It simplifies what it makes.
        Pass("tile-ensembles", lambda x: _tile_ensembles(x, target), needs=[Op.LOOP]),
        # Makes a trip cost what it touches. After tiling, whose proofs read the selects that this removes.
        Pass("sparse-updates", lambda x: _sparsify_updates(x, options), needs=[Op.LOOP]),
        # After the proof that a tile may stop, and before FMAs make two copies of a test differ.
        Pass("rotate-loops", _rotate_loops, needs=[Op.LOOP]),
        # Dot strength reduction and packing, once transposes and constants have settled.
        Pass("lower-dots", lambda x: _lower_dots(x, target, options), needs=[Op.DOT, Op.CONVOLUTION]),
        # Hoists and folds the packing of dots' operands.
        Pass("simplify", simplify, is_idempotent=True),
        # After CSE has merged equal values, and before fusion repeats any.
        Pass("fma-contraction", contract_to_fma),
        Pass("fuse", lambda x: fuse(x, policy)),
    ]


# Each of these imports its pass, so that a process's first compile waits for only those that it needs.


def _interleave_fft_boundaries(entry: Computation) -> Computation:
    from hlow.backends.cpu.passes.fft_boundary import interleave_fft_boundaries

    return interleave_fft_boundaries(entry)


def _split_complex(entry: Computation) -> Computation:
    from hlow.passes.expanders.split_complex import split_complex

    return split_complex(entry)


def _drop_unused_vectors(entry: Computation) -> Computation:
    from hlow.backends.cpu.passes.unused_vectors import drop_unused_vectors

    return drop_unused_vectors(entry)


def _sparsify_updates(entry: Computation, options: Options) -> Computation:
    from hlow.passes.sparse_updates import sparsify_updates

    return sparsify_updates(entry, flushes_subnormals=options.flush_subnormals)


def _rotate_loops(entry: Computation) -> Computation:
    from hlow.passes.loop_rotation import rotate_loops

    return rotate_loops(entry, wide_flags=True)


def _lower_dots(entry: Computation, target: Target, options: Options) -> Computation:
    from hlow.backends.cpu.passes.dots import lower_dots

    return lower_dots(entry, target, options)


def _tile_ensembles(entry: Computation, target: Target) -> Computation:
    from hlow.passes.ensembles import tile_ensembles
    from hlow.passes.ensembles.sizing import TilePolicy

    policy = TilePolicy(
        target.vector_bytes,
        tuning.TILE_VECTORS,
        tuning.TILE_LONE_VECTORS,
        tuning.ENSEMBLE_LEAST_COST,
        tuning.ENSEMBLE_SHAREABLE_COST,
        tuning.ENSEMBLE_ENOUGH_TILES,
        tuning.ENSEMBLE_MOST_BYTES,
    )
    return tile_ensembles(entry, policy)


def generate(compilation: Compilation, target: Target, probe: Probe | None = None, unit: Unit | None = None) -> CpuCode:
    """`probe` emits code around each thunk, for a profiler."""
    fused = compilation.run(passes(compilation, target))
    with stage("emit"):
        # Each fusion's emitter is chosen first, since that settles how much scratch memory it needs.
        kernels = KernelEmitter(unit or Unit(target), compilation.options, tight_fusions(fused))
        plan = make_plan(fused, lambda fusion: kernels.strategy(fusion).shared_bytes, compilation.donated)
        parallel = parallel_loops(plan.thunks, kernels.strategy, kernels.threads)
        program = emit_program(plan, kernels, {} if probe else parallel, probe)  # a probe's record is one thread's
        return CpuCode(fused, target, plan, kernels, parallel, program)


def machine_code(compilation: Compilation, target: Target) -> tuple[CpuCode, list[bytes]]:
    """The program's object files, and no text. LLVM works while the emitters do, on what the kernel cache lacks."""
    check_runs_here(target)
    unit = IncrementalUnit(target, [value for name, value in vars(tuning).items() if name.isupper()])
    with unit.queue.running():
        code = generate(compilation, target, None, unit)
        with stage("machine code"):
            return code, unit.object_files()


@dataclass
class CpuCode:
    fused: Computation
    target: Target
    plan: Plan
    kernels: KernelEmitter
    parallel: dict[For, ParallelLoop | str]
    program: CpuProgram

    @property
    def text(self) -> str:
        return self.program.text

    def emitted(self) -> dict[Thunk, Emitted]:
        return {thunk: self._emitted(thunk) for thunk in walk(self.plan.thunks) if isinstance(thunk, Launch)}

    def threading(self) -> dict[Thunk, str]:
        return {
            loop: f"its trips are independent, but {x}" if isinstance(x, str) else f"in parallel, as {x.tasks} tasks"
            for loop, x in self.parallel.items()
        }

    def _emitted(self, thunk: Launch) -> Emitted:
        strategy, overwritten = self.kernels.strategy(thunk.node), overwritten_by(thunk)
        return Emitted(strategy.name, [f"@{self.kernels.names[phase, overwritten]}" for phase in strategy.phases])
