"""Memoising functions of indices. A kernel asks for the same few again and again, and so do kernels of one shape."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, TypeVar, cast

from hlow.system.compiling import table_for_compiles

F = TypeVar("F", bound=Callable[..., Any])
_MOST_REMEMBERED = 4096
_terms_of = attrgetter("terms")


def memoised(function: F, *, by_terms: bool = False) -> F:
    """For a pure function of a multi-index and some hashable arguments.

    It goes by the indices' identity. Equal ones may have their terms in another order, and the code for a program must
    not depend on what was compiled before it.
    """
    known: dict[tuple[Any, ...], tuple[Any, object]] = table_for_compiles()

    @functools.wraps(function)
    def recall(at: Sequence[Any], *arguments: Any) -> Any:
        key = (*map(id, map(_terms_of, at) if by_terms else at), arguments)
        found = known.get(key)
        if found is None:
            if len(known) >= _MOST_REMEMBERED:
                known.clear()
            found = known[key] = function(at, *arguments), tuple(at)  # which keeps their ids from being used again
        return found[0]

    return cast(F, recall)


def memoised_by_terms(function: F) -> F:
    """For one that takes no notice of the indices' offsets, which are all that differs between unrolled iterations."""
    return memoised(function, by_terms=True)
