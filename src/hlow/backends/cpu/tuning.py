"""The CPU back end's thresholds and unit costs, in one table. They change speed, and at most the order of a sum.

How each was found: "Measured" gives what was seen, on the two Zen 3 cores of docs/performance.md, and "Hardware" the
fact that it follows from. All the others are estimates: the benchmarks run well with them, but no sweep is recorded.

Code reads `tuning.NAME` where it needs it, so a test or a benchmark may set one and compile with `cache=False`. Those
of the runtime, and `FFT_LARGEST_UNROLLED_RADIX`, go into code that is compiled once in a process: set them before that.
A cost is in vector instructions unless it says otherwise. The coefficients of a cost formula stay in that formula.
"""

# Parallel task partitioning (emitters/strategy.py)
TASK_COST = 30_000  # that is worth handing to another thread: some 10 microseconds
LEAST_TASK_COST = 4000  # where there are threads to spare; about what twice the threads add to a fork and a join
UNITS_PER_THREAD = 4  # that a kernel is cut into where it can be, so that no thread waits long for the last
TASKS_WORTH_SHARING = 0.5  # a phase's least cost, in TASK_COSTs, for workers that are awake to take part
TASKS_WORTH_WAKING = 1.5  # the same, if they may be asleep
OVERLAP_MOST_KERNELS = 32  # that are independent, in one fork and join (emitters/overlap.py)
SERIAL_COPY_BYTES = 1 << 17  # at most, of a copy or a fill that is not worth another thread
COPY_COST_PER_BYTE = 1 / 4

# Tiered optimisation (emitters/tiers.py)
COLD_SHARE = 0.02  # of a program's time, for all cold functions together
COLD_ALLOWANCE = 200  # instructions more, which vanish beside the cost of any call of a program
KERNEL_CALL_COST = 10  # instructions
KERNEL_ARGUMENT_COST = 3  # instructions
# Values in a function. Measured: unoptimised, each takes up to a dozen bytes of stack; a thread may have only 512 kB.
MOST_COLD_VALUES = 20_000

# Generic programs (generic/). A loss is what a call costs beyond a specialised one.
COMPILE_COST = 3e7  # of specialising a program of one op. Measured: some 10 milliseconds
COMPILE_COST_PER_OP = 7e5  # of each further op. Measured on JAX's random initialisers
GENERIC_LOST_SHARE = 0.25  # of that cost, which a program's calls may lose before it is specialised
COST_PER_SECOND = 3e9
GENERIC_VISIBLE_SHARE = 0.05  # of the time that passes; if all programs together lose more, they are specialised
GENERIC_FEW_CALLS = 8  # of a program, at least, between two reviews of that
GENERIC_LOSS_PER_REVIEW = 30_000  # that it loses between them, at least, since a review is in Python
GENERIC_HOT_LOSS = 150  # at most, for a function that its author compiled, and that may be timed after one call
GENERIC_LEAST_LOSS = 1 / 16  # as a share of a call's cost: a kernel that knows its sizes always gains a little
GENERIC_MOST_NODES = 1000
GENERIC_MOST_CONSTANT_BYTES = 1 << 16
GENERIC_MOST_SCRATCH_BYTES = 1 << 24
GENERIC_LEAST_ELEMENT_COST = 1 / 8  # of any step
GENERIC_ROW_COST = 24  # of calling a kernel
GENERIC_REDUCTION_COST = 6  # of an element, whose total goes through memory
GENERIC_CHEAP_OP = 2  # the most that an op costs, for its kernel to do several registers at a time
GENERIC_REGISTERS = 4  # that it then does
GENERIC_TRIP_COST = 4  # of a vector kernel's loop, which is not optimised
GENERIC_SHORT_ROW = 8  # elements; a scalar kernel would rather go along a longer axis

# Inlining and outlining of thunks (emitters/program.py, emitters/thunks.py)
SMALL_KERNEL_COST = 250  # at most, of a kernel that is inlined into a loop, and of a trip that does not poll for Ctrl-C
MOST_INLINED_KERNELS = 150  # in one function
TABLE_LEAST_LAUNCHES = 24  # in a row, that repay compiling the loop that walks a table of them
TABLE_LEAST_COST = 5000  # of their mean. Measured: each takes 6 nanoseconds longer than it does as code
MOST_FUNCTION_WEIGHT = 2000  # thunks and their slices, in one function; LLVM's time is quadratic in its length
STACK_SLICE_BYTES = 512  # at most, of a slice that a loop keeps on the stack
MOST_STACK_SLICES = 256  # in one loop
BRIEF_PROGRAM_COST = 20_000  # at most, of a program whose call keeps the GIL
MOST_UNPOLLED_COST = 1e8  # of a whole loop that does not poll for Ctrl-C

# Asynchronous dispatch of JAX's calls (jax/pjrt/executables.py)
LEAST_QUEUED_COST = 6e6  # of a program that is worth waking a thread for, and then its caller: some 2 milliseconds
MOST_QUEUED_COST = 1e9  # of the calls behind the running one; and of a queued loop, which Ctrl-C cannot stop
MOST_QUEUED_BYTES = 1 << 28  # of results and scratch, for the calls behind the running one
MOST_QUEUED_CALLS = 64

# Fusion and row pipelines (pipeline.py, emitters/kernels.py)
FUSION_MOST_OPERANDS = 96  # arrays that one kernel may read and write
PIPELINE_ROW_BYTES = 1 << 20  # at most, of the values that pass between the stages in one row
PIPELINE_LEAST_BYTES = 1 << 17  # that stages share; a smaller value stays in cache as it is
PIPELINE_LEAST_TILES = 16  # that the rows are cut into, so that threads can share them
PIPELINE_LEAST_DOT_ROWS = 48  # in a tile, so that reading a dot's right operand again costs little

# Ensembles and parallel loops (pipeline.py, emitters/parallel_loops.py)
ENSEMBLE_LEAST_COST = 50_000  # of a loop that is cut into tiles, which takes time to compile
ENSEMBLE_SHAREABLE_COST = 120_000  # of one kernel, from which threads share it well enough with no tiles
ENSEMBLE_ENOUGH_TILES = 16  # to be preferred to sharing such kernels
ENSEMBLE_MOST_BYTES = 1 << 26  # of the terms that a distributed loop stacks, or of all tiles' copies of shared state
TILE_VECTORS = 4  # that a tile's average op fills. Hardware: so many in flight hide an op's latency
TILE_LONE_VECTORS = 16  # that one member's average op must fill, for a tile to be that member alone
PARALLEL_LOOP_MOST_TASKS = 2048  # so that claiming them costs little beside trips of unknown length
PARALLEL_LOOP_MOST_BYTES = 1 << 24  # of a trip's scratch, which each thread needs; `lax.map` is often there to save it
PARALLEL_LOOP_MOST_BYTES_ALONE = 1 << 28  # the same, for tiles, or if a trip's kernels are too small to share
PARALLEL_LOOP_MARGIN = 1.25  # the factor by which threads in kernels must beat threads across trips, for their barriers

# Loop nests: vectorisation, peeling, unrolling and tiling (emitters/loops/)
LOOP_MOST_SPLITS = 4  # of axes, to rid the indices of divisions
LOOP_MOST_PEELED_PIECES = 34  # that one axis is cut into; each is a copy of the body
LOOP_ENOUGH_UNITS = 128  # trips of the outer loops, for threads to share
LOOP_LEAST_ALIGNED_TRIPS = 8  # of a peeled piece, from which one more is worth it to align the stores
LOOP_LONGEST_PERIOD = 7  # registers, of a vector that spans whole periods of a dilated load
LOOP_FEW_ELEMENTS = 512  # below which unrolling is not worth its compile time
LOOP_MANY_ELEMENTS = 1 << 14  # from which a middling body is unrolled four times, not twice
LOOP_MIDDLING_BODY = range(18, 72)  # ops: about one math function
TIGHT_LOOP_LEAST_RUNS = 1000  # of a loop's body in a call, from which even its small kernels are unrolled
TIGHT_LOOP_MOST_OPS = 400  # in that body
TIGHT_LOOP_KERNEL_COST = 1000  # at most, of a kernel that is inlined into it
TIGHT_LOOP_VECTORS = 4  # that such a kernel does at a time
TIGHT_LOOP_MOST_COPIES = 32  # of such a kernel's body, if it is unrolled fully
UNROLL_LONGEST_AXIS = 4  # elements of an axis that is unrolled fully
UNROLL_MOST_OPS = 400  # in the unrolled body
UNROLL_MARGIN = 1.2  # the factor by which it must beat other schedules, since it is slower to compile
TRANSPOSE_MOST_SIDE = 16  # elements, of a square that is transposed in registers
TRANSPOSE_BLOCK = 128  # elements along each side of a cache block
TRANSPOSE_ALIASING = 1024  # elements. Hardware: rows of a multiple of this length fall in the same few cache sets
TRANSPOSE_BEYOND_CACHE_BYTES = 1 << 24  # Hardware: an array and its transpose then fill a 32 MB last-level cache

# Reductions (emitters/loops/reduction.py)
REDUCE_ACCUMULATORS = 4  # registers. Hardware: they hide the reducer's latency
REDUCE_MOST_OPS = 160  # in the body, over all accumulators
REDUCE_ENOUGH_CHUNKS = 16  # that a reduction with few results is split into, even if they are short
REDUCE_LONG_CHUNK = 512  # trips, beside which a chunk's partial results cost nothing
REDUCE_MOST_CHUNKS = 1024  # for the largest machines
REDUCE_LEAST_STRIP_BYTES = 512  # of each row, for a thread that takes a part of a chunk's results
REDUCE_STREAMS = 4  # rows that a wide column reduction reads at once. Measured: 8 lost a fifth of memory's speed
REDUCE_WIDE_ROW_BYTES = 1024  # from which a row is wide
REDUCE_LEAST_STREAM_BYTES = 1 << 16  # of an array that is prefetched. A layer's weights are seldom in the cache
REDUCE_PREFETCH_DISTANCE = 2048  # bytes, over an element's. Measured: int8 gains 13% and bf16 3%, but f32 loses
REDUCE_HORIZONTAL_COST = 8  # of reducing a vector's lanes to one
REDUCE_COSTLY_EPILOGUE = 16  # ops, past which the epilogue may be worth doing on a vector of results

# GEMM: the register tile, MR x NR (emitters/gemm/tiles.py)
GEMM_USUAL_MR = 6  # rows. Hardware: 6 x 2 vectors of accumulators, and their operands, fit in 16 registers
GEMM_MOST_MR = 8  # rows. Hardware: each takes a general register for its address
GEMM_MOST_NR_VECTORS = 4  # vectors across a tile
GEMM_FMAS_IN_FLIGHT = 8  # Hardware: two start in each cycle, and each takes four
GEMM_NEW_MICROKERNEL_MARGIN = 1.03  # the factor by which another tile must beat the usual, whose code GEMMs share
GEMM_MANY_PANELS = 16  # micro-panels, from which a narrower microkernel for the last is not worth compiling

# GEMM: cache blocking (MC, NC, KC), packing and split-K (emitters/gemm/blocking.py)
GEMM_MOST_KC = 512  # words. Hardware: MR rows so long stay in the first-level cache
GEMM_STREAMING_KC = 16  # words, if the right operand comes straight from memory: the processor prefetches each row
GEMM_L2_SHARE = 0.5  # of the second-level cache, for a KC x NC block of the right operand
GEMM_MOST_SUM_BYTES = 1 << 20  # of an MC x NC block of sums that waits for the next block of K
GEMM_TILES_TO_A_GROUP = 4  # register tiles, one below another, in a call of the microkernel
GEMM_FAR_STRIDE = 64  # elements along K; beyond it each takes a cache line, and they often fall in the same few sets
GEMM_FEW_ROWS = 24  # with no more, the right operand is read too seldom to repay packing
GEMM_FEW_COLUMNS = 64  # with no more, the left is
GEMM_PREFETCH_STEPS = 4  # ahead along K, while packing: short runs that are far apart defeat the processor's prefetcher
GEMM_ENOUGH_UNITS = 64  # of work, for the largest machines; split-K makes up the number
GEMM_LEAST_SPLIT_K = 1024  # elements of K, in each split
GEMM_LONG_SPLIT_K = 2048  # elements of K, beside which a small result's partial sums cost nothing
GEMM_MOST_SPLITS = 256  # of that length, for the largest machines
GEMM_PACKING_COST = 6  # of a vector, in multiply-adds
GEMM_COPY_COST = 3  # of a vector, leaving out the wait for memory
GEMM_CALL_COST = 40  # of calling the microkernel
GROUPED_LEAST_ROWS = 96  # in a block of a ragged dot's large group; each block packs the group's matrix again

# GEMM: prefetching the next block of the right operand (emitters/gemm/lookahead.py). Measured on weights in memory.
GEMM_LOOKAHEAD_MOST_ROWS = 400  # it gains 40% with 16 rows, 5% with 200 and nothing with 500
GEMM_LOOKAHEAD_IN_PLACE_ROWS = 12  # with more, packing a block that is in the cache repays itself
GEMM_LOOKAHEAD_L2_SHARE = 0.25  # for a block, since the next must fit too
GEMM_BURST_LINES = 4  # cache lines
GEMM_LEAST_BURST_INTERVAL = 8  # steps

# GEMM: operands that are swapped, or packed ahead (passes/dots.py)
SWAP_MOST_ROWS = 16  # of a wide dot that swaps its operands, so as not to transpose the right one
PREPACK_LEAST_SCORES = 256  # keys. Measured: packing attention's values gains 10% with 1,500, and nothing with 128
PREPACK_MOST_PADDED_ROWS = 64  # of a dot whose last micro-panel is padded: cropping keeps the epilogue from fusing

# Direct convolution (emitters/convolution.py, passes/convolution_layouts.py)
CONVOLUTION_FEW_PHASES = 16  # up to this many, a depthwise kernel tests each tap for a hole
CONVOLUTION_SHORT_AXIS = 8  # elements; fewer do not fill a vector
CONVOLUTION_ACCUMULATORS = 12  # vectors. Hardware: with their operands they fit in 16 registers
CONVOLUTION_LONGEST_SPAN = 2048  # results in a unit of work
CONVOLUTION_LONG_SUM = 256  # terms; a longer sum is made in blocks, which bounds its error

# Scan (emitters/scan.py)
SCAN_MOST_LANES = 16  # of a vector that is scanned in registers
SCAN_LEAST_BLOCK = 256  # vectors that are added one after another
SCAN_LEAST_SHARED_LINE = 1 << 20  # elements; threads read a line twice to share it, so it must be long
SCAN_ENOUGH_LINES = 8  # from which threads take whole lines, unless most would have none
SCAN_WORTH_SHARING = 100_000  # the cost of a line that they then share
SCAN_LEAST_STRIP = 64  # lines; threads that take fewer fight over cache lines
SCAN_STRIP = 512  # neighbouring lines that advance together, when the axis is not the last

# Scatter and select-and-scatter (emitters/scatter.py, emitters/select_and_scatter.py)
SCATTER_INDEX_COST = 6  # of reading and checking one window's indices
SCATTER_MOST_REGISTERS = 8  # of a window, at a time
SCATTER_LIST_BLOCK = 512  # indices that a band, or a tile of rows, looks through at a time
SCATTER_ROWS_IN_TILE = range(4, 32)  # the least and most that share one reading of the indices
SCATTER_SHORT_ROW = 32  # elements; each window then goes down a longer tile of rows, not each row along the windows
POOL_PASS_COST = 8  # in taps, of storing an element between the passes of a separable window (passes/windows.py)
POOL_FEW_TAPS = 16  # in a window whose gradient is scattered by a second pass over it, with masks

# Sort (emitters/sort/). Costs are in cycles.
SORT_COMPARATOR_COST = 40  # for each element, in a pass of the merge sort that calls a comparator
SORT_MOST_KEY_BITS = 160  # for one kernel, with a round of code for every 50; more take a loop (passes/sorts.py)
SORT_WORD_COST = 2  # to make a word, and again to move its element
SORT_WORD_SHARE = 0.04  # of that, for each fused op, which optimising would save; the rest is a wait for memory
BITONIC_PASS_COST = 2.5  # for each word
BITONIC_LEAST_WIDE_LINE = 256  # words, from which the networks use vectors of more than four
RADIX_DIGIT_BITS = 11  # at most. Hardware: a cache line for each bucket must stay in the second-level cache
RADIX_LEAST_CHUNK = 1 << 15  # words that are worth a thread
RADIX_ENOUGH_CHUNKS = 32  # of all lines together, to keep the threads busy
RADIX_HISTOGRAM_COST = 3  # for each word
RADIX_SCATTER_COST = 7.5  # for each word
RADIX_BUCKET_COST = 3  # for each value of a digit

# Top-k (emitters/top_k.py)
TOP_K_LEAST_PART = 1 << 16  # elements of a long line that are worth a thread
TOP_K_PART_PER_RESULT = 1000  # elements of a part, at least, for each that it keeps
TOP_K_ENOUGH_PARTS = 16  # of all lines together
TOP_K_SHORT_LIST = 32  # entries; a longer list takes a binary search
TOP_K_LONGEST_SELECTION = 4096  # elements of a line, for a selection sort

# FFT (passes/fft.py, emitters/library_calls/fft.py)
FFT_LARGEST_RADIX = 127  # a stage's work grows with its radix; past this, Bluestein's algorithm does less
FFT_LARGEST_UNROLLED_RADIX = 7  # a larger one's butterfly is a loop
FFT_SHORTEST_SPLIT = 512  # elements; a shorter transform is done whole, even if no others fill the lanes beside it
FFT_MOST_SCRATCH_BYTES = 1 << 20  # a thread's; with more, the four-step algorithm, which stays in cache, is quicker
FFT_ODD_REAL_ALLOWANCE = 4  # times that, for odd real lengths: they touch half, and their four steps take more passes
FFT_STRIP_BYTES = 256  # of each part of each row, that a transform down columns takes at once
FFT_ENOUGH_UNITS = 16  # for the threads, from which a unit may be a strip or a slab
FFT_SKEW_LINES = 5  # cache lines between the two buffers. Hardware: sizes that are powers of two share cache sets

# Solvers (emitters/library_calls/, passes/expanders.py). Sizes are a matrix's rows or columns.
SOLVER_LARGEST_UNROLLED = 4  # of a lone matrix that lives in registers
SOLVER_LARGEST_SCALAR = {"cholesky": 12, "lu": 16, "triangular_solve": 0}  # for plain loops, with no batch to vectorise
SOLVER_LARGEST_COMPLEX = 8  # in a batch that fills only two lanes
SOLVER_LARGEST_BATCHED = 32  # of matrices that take a lane each
SOLVER_MOST_LANE_BYTES = 1 << 15  # of a matrix in a batch of QR, eigh or SVD. Measured: LAPACK draws level soon after
SOLVER_REGISTERS = 2  # of lanes, in such a batch. Hardware: a root and a quotient leave time for two
SOLVER_LARGEST_CHOLESKY = 1024  # one thread does each matrix; past this, LAPACK's threads gain more than they cost
SOLVER_LARGEST_WIDE_SOLVE = 1024  # past this, packing the triangle as BLAS does pays, given many right-hand sides
SOLVER_FEW_PANELS = 4  # of right-hand sides, that are not yet many
SOLVER_WORTH_TRANSPOSING = 128  # from which a transposed triangle is copied, to be read along its rows
LU_LARGEST = 2048  # one thread factors each panel; past this, LAPACK's threads do better on a large machine
LU_WORTH_SHARING = 192  # from which a lone matrix's updates are shared by the threads
LU_PANELS = 10  # that a matrix is cut into: wider ones update more quickly, but take longer to factor
LU_WIDEST_PANEL = 128
LAPACK_CALL_COST = 1000  # instructions
LAPACK_MOST_LOCAL_BYTES = 1 << 23  # of workspace, for each thread that shares a batch
BLAS_LARGEST_UNTHREADED = 16  # for which OpenBLAS needs no telling. Measured: it woke its threads from 24
BLAS_WORTH_THREADS = 96**3  # M x N x K. Measured: a second thread gives trsm 1.2x there
LAPACK_WORTH_THREADS = 448**3  # the same. Measured: 0.7x to 1.2x up to 384 cubed, and 0.1x on a busy machine

# The runtime (runtime/)
SPIN_NANOSECONDS = 500_000  # before a worker sleeps: longer than most gaps between kernels; waking takes some 50,000
SPINS_PER_YIELD = 128
WAKE_FAN_OUT = 4  # sleeping workers that one thread wakes; each costs it a system call
JOIN_SPIN_NANOSECONDS = 5_000_000  # that a caller spins for a worker's last task, so that a nap adds little to the wait
JOIN_NAP_MICROSECONDS = 50
POLL_MICROSECONDS = 200_000  # between checks for Ctrl-C
SMALL_COLLECTIVE_BYTES = 1 << 12  # at most, of a device's array in a collective that one thread does for all
SMALL_CROWDED_COLLECTIVE_BYTES = 1 << 15  # the same, if a second meeting would take a context switch for each device
COLLECTIVE_STEP_BYTES = 128  # that a collective reduces at a time
COLLECTIVE_COST = 5_000  # of a meeting
STACK_ARENA_BYTES = 1 << 13  # at most, of scratch memory that a call takes from its stack
LEAST_RECYCLED_BYTES = 1 << 13  # malloc is as good for anything smaller
LEAST_HUGE_PAGE_BYTES = 1 << 22  # of a block that asks for huge pages. Hardware: it then holds a whole one of 2 MB
LARGEST_REALIGNED_BYTES = 1 << 24  # a copy of a larger constant costs more than its alignment saves
