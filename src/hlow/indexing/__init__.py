"""The index algebra, and each op's indexing map. In XLA: IndexingMap and indexing analysis."""

from hlow.indexing.algebra import ZERO, Index, MultiIndex, Var, delinearize, linearize

__all__ = ["ZERO", "Index", "MultiIndex", "Var", "delinearize", "linearize"]
