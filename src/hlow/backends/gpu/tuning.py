"""The sizes and thresholds that shape GPU launches. They change speed, and at most the order of a sum.

None has been measured. `benchmarks/gpu_tuning.py` sweeps them on a device, and prints the best.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Counts of threads, and sizes of tiles, are powers of two."""

    threads: int = 256  # to a block, unless an algorithm asks otherwise
    waves: int = 16  # of blocks; past that, each block does the work of several
    access_bytes: int = 16  # that a thread loads or stores at once
    lane_budget: int = 600  # instructions for all of a thread's lanes; more would cost registers and compile time
    busy_threads: int = 128  # that each multiprocessor must have before a thread of a loop takes several elements

    split_steps: int = 32  # of a reduction to a thread, from which sharing it among blocks pays for a second kernel
    split_waves: int = 2  # of blocks that it is then shared among
    column_threads: int = 1024  # to a block of a column reduction with few columns and little arithmetic
    pipeline_runs: int = 4  # of lanes that a thread takes in a row, when there are rows enough
    lone_row: int = 1 << 14  # elements that one block of a pipeline may go through while multiprocessors stand idle
    scan_chunks: int = 1024  # at most, to a line

    transpose_side: int = 32  # of a tile, in words
    product_side: int = 64  # of a tile of a generated dot, at most

    sort_tile: int = 2048  # elements that the bitonic sort orders in shared memory
    sort_threads: int = 512
    radix_length: int = 1 << 14  # of a line of 32-bit keys, past which the radix sort needs the fewer passes
    radix_words: int = 24  # of records that a thread holds
    radix_blocks: int = 1024
    top_k_tile: int = 256  # finalists that top-k sorts at a time, unless k needs more

    scatter_batch: int = 4  # updates that a thread loads before its first atomic
    bin_bytes: int = 32 << 10  # at most, for a histogram in shared memory
    bin_updates: int = 16  # to a bin in each block, at least

    resident_items: int = 1024  # in one thunk of a loop that runs as one kernel
    resident_bytes: int = 8 << 10  # of such a loop's scratch memory, up to which it is kept in shared memory
