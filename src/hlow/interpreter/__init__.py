"""Every op in NumPy: the oracle that the compiled devices are tested against, and what constant folding runs.

A value is an array, a tuple of values, or None for a token.
"""

from hlow.interpreter.evaluator import evaluate, evaluate_node, prepare

__all__ = ["evaluate", "evaluate_node", "prepare"]
