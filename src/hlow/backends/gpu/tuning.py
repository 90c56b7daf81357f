"""The sizes and thresholds that shape the GPU back end's speed. At most they change the order of a sum.

Every one was chosen by reasoning, and none by measurement. `benchmarks/gpu_tuning.py` sweeps the fields of `Tuning` on
a device, and prints the best; it does not sweep the constants. Hardware limits are in `targets.py`, or where they bind.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Counts of threads, and sizes of tiles, are powers of two."""

    threads: int = 256  # threads to a block, unless an algorithm asks otherwise
    waves: int = 16  # waves of blocks; past that, a grid-stride loop takes several trips
    access_bytes: int = 16  # that a thread loads or stores at once
    lane_budget: int = 600  # instructions for all of a thread's lanes; more would cost registers and compile time
    busy_threads: int = 128  # threads that each multiprocessor must have before a loop is vectorised

    split_share: int = 32  # reduced elements to a thread, from which a split among blocks pays for a second kernel
    split_waves: int = 2  # of blocks that it is then shared among
    column_threads: int = 1024  # to a block of a column reduction with few columns and little arithmetic
    pipeline_runs: int = 4  # vectors that a thread takes of a row, when there are rows enough
    lone_row: int = 1 << 14  # elements that one block of a pipeline may go through while multiprocessors stand idle
    scan_chunks: int = 1024  # at most, to a line

    transpose_side: int = 32  # of a tile, in words
    gemm_tile: int = 64  # rows and columns of a generated GEMM's tile, at most

    sort_tile: int = 2048  # elements that the bitonic sort orders in shared memory
    sort_threads: int = 512  # to a block of the bitonic sort, at most
    radix_length: int = 1 << 14  # of a line of 32-bit keys, past which the radix sort needs the fewer passes
    radix_words: int = 24  # of records that a thread holds
    radix_blocks: int = 1024  # that the radix sort's lines are cut among
    top_k_tile: int = 256  # finalists that top-k sorts at a time, unless k needs more

    scatter_batch: int = 4  # updates that a thread loads before its first atomic
    bin_bytes: int = 32 << 10  # at most, for a histogram in shared memory
    bin_updates: int = 16  # to a bin in each block, at least

    persistent_items: int = 1024  # threads' worth of work in one thunk of a persistent kernel, at most
    persistent_bytes: int = 8 << 10  # of its scratch memory, up to which that is kept in shared memory


# Passes.
LIBRARY_MIN_MULTIPLICATIONS = 1 << 20  # a smaller dot or convolution gains more by fusing with its neighbours
DIRECT_CONVOLUTION_MAX_TAPS = 256  # that one thread sums; a longer sum is better as a reduction
UNROLLED_SOLVER_SIZE = 8  # rows or columns, up to which a solver is expanded into plain ops
FUSION_MAX_OPERANDS = 96  # arrays that one kernel may read and write
PIPELINE_ROW_BYTES = 32 << 10  # of shared memory for what passes between stages, with room left for their own use
PIPELINE_SMALL_BYTES = 1024  # of a stage's results, up to which saving a launch matters more than having rows to share
MERGED_FUSIONS = 8  # to a horizontal or multi-output fusion, at most; also the operands of each in a horizontal one

# Loops and transposes.
CONCATENATE_COST = 16  # instructions charged to `lane_budget` for each operand of a concatenate
REDUCTION_COST = 32  # instructions charged to it for each reduction
ROW_BLOCK_THREADS = range(96, 513)  # block sizes at which a block to each row still fills a multiprocessor
BROADCAST_MIN_COPIES = 8  # of a broadcast array, for it to be cheap to read element by element
TRANSPOSE_MIN_SIDE = 16  # elements; with a shorter side, the loop emitter does the transpose

# Reductions and scans.
COLUMN_TILE_WIDTH = 32  # threads across the columns of a column reduction
LIGHT_REDUCTION_COST = 40  # instructions; few enough for the registers that a block of 1024 threads leaves each
SPLIT_REDUCTION_MIN_SHARE = 2  # reduced elements to a thread of a reduction that is split among blocks
SPLIT_REDUCTION_MAX_SPLITS = 1024  # blocks to a result
SERIAL_SCAN_LENGTH = 16  # elements of a line, up to which one thread scans it alone
SCAN_MIN_CHUNK_TILES = 8  # tiles to a chunk of a long line

# Generated GEMMs.
GEMM_THREADS_ACROSS = 16  # threads along each side of a tile
GEMM_K_TILE_BYTES = 64  # of each operand's K axis that a block holds at a time
SPLIT_K_MIN_DEPTH = 256  # elements of the K axis to a split
SPLIT_K_MAX_SPLITS = 64  # blocks to a tile

# Sorts and scatters.
RADIX_RECORD_WORDS = 4  # past that it is cheaper to gather a record once than to move it in each pass
RADIX_ITEMS_PER_THREAD = 16  # records, at most
TOP_K_MIN_GROUP = 4  # candidates to a group of the tournament
TOP_K_MAX_GROUP = 32  # candidates, likewise
SERIAL_SCATTER_UPDATES = 32  # updates that may collide, up to which one thread takes them in turn
SEGMENT_PREFETCH = 16  # elements that a thread of a sorted scatter loads ahead

# Persistent kernels.
PERSISTENT_MAX_THUNKS = 64  # in the loop, all of which are inlined into the kernel
PERSISTENT_MAX_BUFFERS = 64  # parameters of the kernel
PERSISTENT_MIN_THREADS = 32  # fewer would be no quicker, and would copy the arena more slowly
PERSISTENT_MAX_BLOCKS = 8  # of a kernel whose threads work together, which the one block takes in turn

# The runtime and the libraries.
GRAPH_MIN_COMMANDS = 3  # fewer in a row are launched directly
CHILD_GRAPH_COMMANDS = 16  # captured together, and so captured again together when an address changes
KEPT_CAPTURES = 4  # of each child graph, since a caller's arrays tend to take turns at a few addresses
KEPT_SCRATCH_BYTES = 16 << 20  # up to this it is kept between runs, so that a graph finds it at the same address
KEPT_FFT_PLANS = 64  # cuFFT's plans hold device memory
AUTOTUNE_ALGORITHMS = 8  # candidates that are timed for each description, at most
AUTOTUNE_RUNS = 3  # timed runs of each
CONVOLUTION_WORKSPACE_BYTES = 1 << 28  # that a plan of cuDNN's may ask for
BATCHED_SOLVER_SIZE = 128  # rows or columns, up to which a batch goes in one call where the libraries have one
SIMULATOR_OPTIMISE_BYTES = 1 << 20  # in a program's largest buffer, from which `cuda-sim` optimises its kernels
