"""The whole interface between the emitters and a GPU: ids, shared memory, barriers, warp shuffles and ballots."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from hlow.backends.gpu.targets import Gpu
from hlow.codegen.arrays import Buffer
from hlow.codegen.convert import convert
from hlow.codegen.indices import as_index
from hlow.ir import DType, Shape
from hlow.ir.dtypes import F64, S32, S64, U32, U64
from hlow.llvm import shuffles
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value

ALIGNMENT = 16  # of every buffer that a kernel is given: the widest access
PARAMETER_BYTES = 4096  # that a kernel may take
GLOBAL, SHARED = 1, 3  # address spaces; NVPTX and AMDGPU number them alike


class GpuPointer(Pointer):
    """An address on a GPU, which has no gather or scatter instruction."""

    def gather(self, offsets: Value, dtype: DType) -> Value:
        return shuffles.join([self.at(offsets.lane(i), dtype).load(dtype) for i in range(offsets.lanes)])

    def scatter(self, offsets: Value, value: Value) -> None:
        for i in range(offsets.lanes):
            self.at(offsets.lane(i), value.dtype).store(value.lane(i))

    def for_atomic(self, nbytes: int) -> Pointer:
        """This address, as the operand of an atomic instruction."""
        return self

    def _read(self, dtype: DType, lanes: int, text: str, *operands: Value) -> Value:
        return super()._read(dtype, lanes, text + ", !invariant.load !{}" if self.readonly else text, *operands)


class Thread(ABC):
    """One thread of a kernel under construction. Declare the buffers, then the numbers; emit; then `finish`.

    Every thread of a block must reach each barrier, and every lane of a warp each shuffle, ballot and warp barrier.
    """

    atomic_scope = ""  # LLVM's name for the whole device
    atomic_notes = ""
    flushes_atomic_sums = False  # whether an atomic f32 add takes subnormals for zero

    def __init__(self, k: Kernel, threads: int, grid: tuple[int, int]) -> None:
        assert isinstance(k.target, Gpu)
        self.k, self.threads, self.warp_size = k, threads, k.target.warp_size
        self.mask_type = DType.integer(self.warp_size, signed=False)
        self.shared_sizes: list[int] = []
        self.id = as_index(self._id("thread", "x", threads), 0, threads - 1)
        self.block, self.block_y = (as_index(self._id("block", axis, n), 0, n - 1) for axis, n in zip("xy", grid))

    def buffer(self, nbytes: int, *, readonly: bool, is_exchanged: bool = False) -> Pointer:
        """The next parameter: global memory that no other parameter overlaps.

        If threads read what others have written there, say so: `noalias` lets LLVM move an access across a barrier.
        """
        attributes = f"align {ALIGNMENT}" if is_exchanged else f"noalias align {ALIGNMENT}"
        if nbytes:
            attributes += f" dereferenceable({nbytes})"
        return GpuPointer.parameter(self.k, attributes, space=GLOBAL, readonly=readonly)

    def number(self) -> Value:
        """The next parameter: an s32 that may differ from launch to launch."""
        return self.k.parameter(S32)

    def shared(self, shape: Shape) -> Buffer:
        """An array that the threads of a block share. It starts with anything in it."""
        self.shared_sizes.append(shape.nbytes)
        return Buffer(self._shared(shape.nbytes), shape, ALIGNMENT)

    def shuffle(self, value: Value, distance: int) -> Value:
        """The scalar that the lane `distance` further on holds; anything, if the warp has no such lane."""
        assert self.threads % self.warp_size == 0, "a shuffle needs whole warps"
        dtype = value.dtype
        if dtype.bits == 64:
            words = value.bitcast(U32, 2)
            return shuffles.join([self._shuffle(words.lane(i), distance) for i in range(2)]).bitcast(dtype, 1)
        bits = value.bitcast(DType.integer(8 * dtype.itemsize, signed=False)) if dtype.is_float else value
        return self._shuffle(bits.cast(U32), distance).cast(bits.dtype).bitcast(dtype)

    def printf(self, template: str, *values: Value) -> None:
        """Print scalars, for debugging. Floats go as doubles (%g), and the rest as 64-bit integers (%lld, %llu)."""
        wide = [convert(x, F64 if x.dtype.is_float else S64 if x.dtype.is_signed else U64) for x in values]
        self._printf(template.encode() + b"\0", wide)

    def has_atomic_add(self, dtype: DType) -> bool:
        """Whether one instruction adds to a float of this type."""
        return not dtype.is_narrow_float

    def _shared(self, nbytes: int) -> Pointer:
        symbol = f"@{self.k.name}_shared{len(self.shared_sizes)}"
        definition = f"internal addrspace({SHARED}) global [{nbytes} x i8] undef, align {ALIGNMENT}"
        self.k.unit.globals[symbol] = f"{symbol} = {definition}"
        return GpuPointer(self.k.root, symbol, space=SHARED)

    def _register(self, intrinsic: str, count: int) -> Value:
        """An id that lies below `count`."""
        return self.k.pure(S32, 1, self.k.call_text("i32", intrinsic) + f", !range !{{i32 0, i32 {count}}}")

    @abstractmethod
    def barrier(self) -> None:
        """Wait for the block's other threads, and see what they have written."""

    @abstractmethod
    def warp_barrier(self) -> None:
        """The same for the warp's other lanes. They do not run in lockstep, and a shuffle orders no memory."""

    @abstractmethod
    def ballot(self, vote: Value) -> Value:
        """A `mask_type` with a bit set for each lane of the warp that votes true."""

    @abstractmethod
    def finish(self) -> None:
        """Add the kernel to its unit, with its launch bounds."""

    @abstractmethod
    def _id(self, of: str, axis: str, count: int) -> Value: ...

    @abstractmethod
    def _shuffle(self, word: Value, distance: int) -> Value: ...

    @abstractmethod
    def _printf(self, template: bytes, values: Sequence[Value]) -> None: ...
