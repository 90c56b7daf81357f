"""Where memory that hlow lays out begins."""

ALIGNMENT = 64  # bytes: a cache line, and the widest vector


def aligned(nbytes: int) -> int:
    """A size or an offset, rounded up to the next such place."""
    return nbytes + -nbytes % ALIGNMENT
