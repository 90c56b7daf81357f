"""What a back end tells the fusion passes about its device."""

from typing import NamedTuple


class FusionPolicy(NamedTuple):
    most_operands: int  # arrays that one kernel may read and write
    row_bytes: int  # at most, of the values that pass between a pipeline's stages in one row
    least_shared_bytes: int = 0  # that stages pass on or both read, for a pipeline to be worth having
    small_bytes: int = 0  # of a stage's results, up to which saving a launch matters more than having rows to share
    pipelines_dots: bool = False  # whether a dot may be a stage
