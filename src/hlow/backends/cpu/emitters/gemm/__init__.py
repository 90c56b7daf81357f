"""GEMM in the manner of GotoBLAS and BLIS, for dots and convolutions alike.

    tiles        chooses the register tile, MR x NR
    blocking     chooses the cache blocks (MC, NC, KC), split-K, and which operands are packed
    driver       the loops around the microkernel
    packing      copies operands into micro-panels, computing any fused producers on the way
    microkernel  the innermost loops
    lookahead    prefetches the next block of the right operand meanwhile
    epilogue     from sums to the fusion's results

A *step* is an index along K. A *line* runs along K: it is a row of the left operand, or a column of the right.
"""
