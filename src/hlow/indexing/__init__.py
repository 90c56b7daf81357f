"""The index algebra, and each op's map from output index to operand index."""

from hlow.indexing.algebra import ZERO, Index, MultiIndex, Var, delinearize, linearize

__all__ = ["ZERO", "Index", "MultiIndex", "Var", "delinearize", "linearize"]
