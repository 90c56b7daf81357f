"""An array seen as lines along one axis, for the kernels that sort, select or accumulate along it."""

from __future__ import annotations

import math

from hlow.indexing.algebra import Index, MultiIndex, delinearize
from hlow.ir import Dims
from hlow.ir.records import dataclass


@dataclass(frozen=True)
class Lines:
    dims: Dims
    axis: int

    @property
    def length(self) -> int:
        return self.dims[self.axis]

    @property
    def count(self) -> int:
        return math.prod(self.dims) // self.length

    @property
    def stride(self) -> int:
        """How far apart a line's elements are, and so how many lines lie side by side."""
        return math.prod(self.dims[self.axis + 1 :])

    def index(self, line: Index, i: Index) -> MultiIndex:
        others = delinearize(line, self.dims[: self.axis] + self.dims[self.axis + 1 :])
        return (*others[: self.axis], i, *others[self.axis :])
