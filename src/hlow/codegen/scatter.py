"""The index arithmetic of a scatter: a batch of indices, each of which places a window."""

from __future__ import annotations

from hlow.codegen.elemental import Elemental
from hlow.codegen.indices import as_index
from hlow.codegen.integers import unsigned
from hlow.indexing import Index, MultiIndex, maps
from hlow.ir import DType, Node
from hlow.ir.shapes import other_axes
from hlow.llvm.values import Value


class Scatter:
    def __init__(self, node: Node) -> None:
        count, attrs = len(node.operands) // 2, node.attrs
        self.attrs, self.combiner = attrs, attrs["to_apply"]
        self.dims = node.operands[0].dims
        self.indices, self.updates = node.operands[count], node.operands[count + 1 :]
        self.window_axes = attrs["update_window_dims"]
        sizes = self.updates[0].dims
        self.batch_sizes = tuple(sizes[d] for d in other_axes(len(sizes), self.window_axes))
        self.window_sizes = tuple(sizes[d] for d in self.window_axes)
        self.spanned = other_axes(len(self.dims), attrs["inserted_window_dims"], attrs["input_batching_dims"])
        self.extent = dict(zip(self.spanned, self.window_sizes))  # of a window, along each axis that it spans

    @property
    def independent_axes(self) -> int:
        """How many leading axes of the batch keep windows apart."""
        return len(self.batch_sizes) if self.attrs["unique_indices"] else self.batching_axes

    @property
    def batching_axes(self) -> int:
        """How many leading axes of the batch are axes of the result too."""
        vector_axis = self.attrs["index_vector_dim"]
        batching = {d - 1 if d > vector_axis else d for d in self.attrs["scatter_indices_batching_dims"]}
        return next(d for d in range(len(self.batch_sizes) + 1) if d not in batching)

    def starts(self, e: Elemental, batch: MultiIndex) -> tuple[dict[int, Index], Value]:
        """A window's corner, and whether all of the window is in bounds. Only then may the corner be used."""
        starts, inside = {}, e.k.constant(True, DType.PRED)
        for part, d in enumerate(self.attrs["scatter_dims_to_operand_dims"]):
            value = e(self.indices, maps.index_part(self.indices, self.attrs["index_vector_dim"], batch, part))
            limit = self.dims[d] - self.extent.get(d, 1)
            start = unsigned(value)  # a negative one is now too large
            inside &= start <= min(limit, value.dtype.max)
            starts[d] = as_index(start, 0, limit)
        return starts, inside

    def element_indices(
        self, batch: MultiIndex, offsets: MultiIndex, starts: dict[int, Index]
    ) -> tuple[MultiIndex, MultiIndex]:
        """Where an element of a window is in the updates, and where it goes."""
        batch_indices, window_indices = iter(batch), iter(offsets)
        rank = len(batch) + len(offsets)
        source = tuple([next(window_indices if d in self.window_axes else batch_indices) for d in range(rank)])
        batching = self.attrs["input_batching_dims"], self.attrs["scatter_indices_batching_dims"]
        window = dict(zip(self.spanned, offsets))
        within = maps.window_index(len(self.dims), window, batch, self.attrs["index_vector_dim"], batching)
        return source, tuple([index + starts.get(d, 0) for d, index in enumerate(within)])
