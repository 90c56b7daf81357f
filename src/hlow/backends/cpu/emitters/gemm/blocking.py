"""Cache blocking (MC, NC, KC), split-K and parallel partitioning of a GEMM, and which operands are packed."""

from __future__ import annotations

import math

from hlow.analysis.matmuls import MatMul
from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.gemm.microkernel import Word
from hlow.backends.cpu.emitters.gemm.operands import Operand
from hlow.backends.cpu.emitters.gemm.spans import even_block
from hlow.backends.cpu.emitters.gemm.tiles import choose_tile, narrow_tile
from hlow.backends.cpu.emitters.strategy import Job
from hlow.indexing.rounding import ceil_div, power_below, round_up
from hlow.ir import Op
from hlow.ir.dtypes import S16, S32


class Blocking:
    """A unit of work is an MC x NC block of one batch's result, over one of the `splits` of K.

    It takes KC steps at a time. The right operand's KC x NC block stays in the second-level cache, where BLIS keeps the
    left's, while the rows pass, `group` at a time. Only `kc` and `splits` affect rounding, and they do not depend on
    the number of threads.
    """

    def __init__(self, job: Job, matmul: MatMul) -> None:
        self.job, self.matmul = job, matmul
        self.word = _choose_word(job, matmul)
        self.lanes = job.target.lanes(self.word.dtype)
        self.left, self.right = (Operand(matmul, self.word, is_left=is_left) for is_left in (True, False))
        self.epilogue_cost = sum(node.op.row.cost for node in job.fusion.nodes if node is not matmul.node)
        self.is_narrow = self._is_narrow()
        self.tile = (narrow_tile if self.is_narrow else choose_tile)(matmul, job.target, job.options)
        self.group = self.tile.rows * tuning.GEMM_TILES_TO_A_GROUP
        self.packs_left = self._packs_left()
        self.looks_ahead = self._looks_ahead()
        self.panel_strides = self._strides_in_place()

        most = job.options.dot_tile_depth or self._most_kc() * self.word.elements
        self.kc = even_block(matmul.depth, most, self.lanes * self.word.elements)
        self.kc_words = self.kc // self.word.elements
        self.split_depth = self._split_depth()
        self.splits = ceil_div(matmul.depth, self.split_depth)
        self.sums_in_place = self._sums_in_place()
        self.mc, self.nc = self._choose_mc_nc()
        self.epilogue_lanes = self._epilogue_lanes()
        self.row_blocks = ceil_div(matmul.rows, self.mc)
        self.column_blocks = ceil_div(matmul.columns, self.nc)

    @property
    def revisits(self) -> bool:
        """Whether a unit takes more than one block of K."""
        return self.split_depth > self.kc

    def cost(self, rows: int, columns: int) -> float:
        """Of a unit of this size, in vector instructions."""
        packing = tuning.GEMM_PACKING_COST
        left = rows * (packing + self.left.cost if self.packs_left else packing / 2)
        right = columns * (packing / 3 if self.panel_strides else packing + self.right.cost)
        steps = min(self.split_depth, self.matmul.depth) / self.word.elements
        return ((rows * columns + left + right) * steps + 4 * rows * columns) / self.lanes

    def own_share(self, rows: int, columns: int) -> float:
        """How much of that cost is outside the microkernel: packing, the epilogue and the calls."""
        left = rows * (tuning.GEMM_COPY_COST + self.left.cost) if self.packs_left else 0
        right = 0 if self.panel_strides else columns * (tuning.GEMM_COPY_COST + self.right.cost)
        finishing = 0 if self.sums_in_place else rows * columns * (tuning.GEMM_COPY_COST + self.epilogue_cost)
        steps = min(self.split_depth, self.matmul.depth) / self.word.elements
        calls = ceil_div(rows, self.group) * steps / self.kc_words
        own = ((left + right) * steps + finishing) / self.lanes + tuning.GEMM_CALL_COST * calls
        return own / self.cost(rows, columns)

    def _epilogue_lanes(self) -> int:
        """A math function is one long chain of dependent instructions, so several must be in flight at once."""
        matmul, body = self.matmul, tuning.LOOP_MIDDLING_BODY
        if self.epilogue_cost < body.start or matmul.node.shape.size < tuning.LOOP_MANY_ELEMENTS:
            return self.lanes
        wanted = self.lanes * (4 if self.epilogue_cost in body else 2)
        return max(math.gcd(wanted, matmul.columns, self.nc if self.nc < matmul.columns else 0), self.lanes)

    def _is_narrow(self) -> bool:
        """Whether columns are too few to fill a vector, and vectors can run along K instead."""
        matmul, left = self.matmul, self.left
        if 2 * matmul.columns > self.lanes or matmul.depth < 4 * self.lanes or self.word.elements > 1:
            return False
        if matmul.is_depth_ragged:
            return False
        return left.has_vectors_of_steps(self.lanes) or (matmul.node.op is Op.DOT and left.step_distance == 1)

    def _packs_left(self) -> bool:
        if self.is_narrow:
            return not self.left.has_vectors_of_steps(self.lanes)
        if not self.left.is_separable or self.job.options.dot_strategy == "packed":
            return True
        is_scattered = self.left.runs_across_lines and self.left.step_distance > tuning.GEMM_FAR_STRIDE
        is_reread = self.matmul.columns > tuning.GEMM_FEW_COLUMNS
        return is_scattered and is_reread and self.job.options.dot_strategy != "small"

    def _looks_ahead(self) -> bool:
        """Whether the right operand is likely to come from memory, and is used too little to hide that."""
        matmul, stored = self.matmul, self.right.stored
        if self.job.rows or self.is_narrow or stored is None:
            return False
        if not self.tile.rows < matmul.rows <= tuning.GEMM_LOOKAHEAD_MOST_ROWS:
            return False  # one tile's rows take the operand in the order of memory, as fast as it can come
        nbytes = matmul.batches * matmul.depth * matmul.columns * stored.dtype.itemsize
        return nbytes > self.job.target.l2_bytes // 2 and self.right.runs(1, 1, self.tile.columns) is not None

    def _strides_in_place(self) -> tuple[int, int] | None:
        """The right operand's strides, if it is not to be packed."""
        strides, forced = self.right.panel_strides(self.tile.columns), self.job.options.dot_strategy
        if strides is None or forced == "packed" or self.is_narrow:
            return None
        columns = self.matmul.columns
        if columns % self.lanes and (columns < self.lanes or self.right.stride(self.right.line) != 1):
            return None  # a ragged last vector takes the columns before it too
        is_dense = abs(strides[0]) <= tuning.GEMM_FAR_STRIDE and strides[0] % self.lanes == 0
        few = tuning.GEMM_LOOKAHEAD_IN_PLACE_ROWS if self.looks_ahead else tuning.GEMM_FEW_ROWS
        is_seldom_read = self.matmul.usual_rows <= few
        return strides if is_dense or is_seldom_read or self.job.rows or forced == "small" else None

    def _most_kc(self) -> int:
        matmul, target = self.matmul, self.job.target
        step_bytes = matmul.columns * self.word.dtype.itemsize
        if self.is_narrow:
            return target.l1_bytes // (2 * step_bytes)
        is_strided = self.panel_strides is not None and abs(self.panel_strides[0]) > tuning.GEMM_FAR_STRIDE
        if is_strided and matmul.usual_rows <= tuning.GEMM_FEW_ROWS and matmul.depth * step_bytes > target.l2_bytes:
            return tuning.GEMM_STREAMING_KC
        takes_a_line_each = not self.packs_left and self.left.runs_across_lines
        return tuning.GEMM_MOST_KC // 4 if takes_a_line_each else tuning.GEMM_MOST_KC

    def _sums_in_place(self) -> bool:
        """Whether the sums are the fusion's result, and fill whole vectors."""
        node, results = self.matmul.node, self.job.fusion.results
        made = results[0].operands[0] if results[0].op is Op.RESHAPE else results[0]
        is_plain = len(results) == 1 and made is node and node.dtype is self.word.dtype
        return is_plain and self.splits == 1 and self.matmul.columns % self.lanes == 0

    def _split_depth(self) -> int:
        """Split-K: a deep matmul with a small result would otherwise have too few units."""
        matmul = self.matmul
        units = matmul.batches * ceil_div(matmul.rows, self.group) * ceil_div(matmul.columns, 4 * self.tile.columns)
        splits = max(1, min(tuning.GEMM_ENOUGH_UNITS // units, matmul.depth // tuning.GEMM_LEAST_SPLIT_K))
        if units < tuning.GEMM_ENOUGH_UNITS:  # threads that took rows instead would each pack the right operand again
            long_splits = power_below(max(1, matmul.depth // tuning.GEMM_LONG_SPLIT_K))
            splits = max(splits, min(long_splits, tuning.GEMM_MOST_SPLITS))
        return round_up(ceil_div(matmul.depth, 1 if self.job.rows else splits), self.kc)

    def _largest_block(self) -> tuple[int, int]:
        """The most rows and columns that the caches allow."""
        matmul, tile, itemsize = self.matmul, self.tile, self.word.dtype.itemsize
        share = tuning.GEMM_LOOKAHEAD_L2_SHARE if self.looks_ahead else tuning.GEMM_L2_SHARE
        in_cache = int(self.job.target.l2_bytes * share) // (self.kc_words * itemsize)
        widest = even_block(matmul.columns, in_cache, tile.columns)
        waiting = tuning.GEMM_MOST_SUM_BYTES // (widest * itemsize) if self.revisits else matmul.rows + tile.rows
        return even_block(matmul.rows, waiting, tile.rows), widest

    def _choose_mc_nc(self) -> tuple[int, int]:
        """The size with which all threads finish soonest: larger units pack less, and smaller ones share better."""
        matmul, tile, threads = self.matmul, self.tile, self.job.threads
        tallest, widest = self._largest_block()
        if self.job.rows:
            return min(tallest, 4 * self.group), widest

        def time(size: tuple[int, int]) -> float:
            units = matmul.batches * self.splits * ceil_div(matmul.rows, size[0]) * ceil_div(matmul.columns, size[1])
            cost = self.cost(*size)
            if cost < tuning.TASK_COST:  # such units are run several to a task
                return max(units * cost / threads, min(units * cost, tuning.TASK_COST)) + tuning.TASK_COST
            imbalance = 0.1 if threads > 1 else 0  # of a unit
            return (ceil_div(units, threads) + imbalance) * cost

        heights = _finer_blocks(matmul.rows, tallest, tile.rows, threads)
        widths = _finer_blocks(matmul.columns, widest, tile.columns, threads)
        return min(((rows, columns) for rows in heights for columns in widths), key=time)


def _finer_blocks(total: int, largest: int, multiple: int, threads: int) -> list[int]:
    fewest = ceil_div(total, largest)
    counts = {fewest + 1, *[fewest * n * 2**i for n in (1, 3) for i in range(threads.bit_length() + 1)]}
    return sorted({round_up(ceil_div(total, count), multiple) for count in counts}, reverse=True)


def _choose_word(job: Job, matmul: MatMul) -> Word:
    """x86 multiplies pairs of 16-bit integers, and adds each pair's products, in one instruction: pmaddwd."""
    given = matmul.node.operands[0].dtype
    is_short = matmul.accumulator is S32 and given.max <= S16.max and not matmul.is_depth_ragged
    return Word(matmul.accumulator, 2 if is_short and job.target.is_x86 else 1)
