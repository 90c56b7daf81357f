"""Array types from the sizes that a text gives."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.errors import Span
from hlow.ir import Dims, DType, Shape
from hlow.ir.limits import check_rank, check_size


def checked_shape(
    dtype: DType, dims: Sequence[int], span: Span | None, dynamic: Dims = (), layout: Dims | None = None
) -> Shape:
    check_rank(len(dims), span)
    return check_size(Shape(dtype, dims, layout, dynamic), span)
