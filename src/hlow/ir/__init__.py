"""The intermediate representation: faithful HLO, with a few flat ops of hlow's own."""

from hlow.ir.dtypes import DType
from hlow.ir.graph import Computation, Node, Origin, make
from hlow.ir.module import Module
from hlow.ir.ops import Op
from hlow.ir.shapes import AnyShape, Dims, Shape, TupleShape
from hlow.ir.sharding import Partitioning

__all__ = [
    "AnyShape",
    "Computation",
    "DType",
    "Dims",
    "Module",
    "Node",
    "Op",
    "Origin",
    "Partitioning",
    "Shape",
    "TupleShape",
    "make",
]
