"""A sort on many keys as a loop of stable sorts on one, least significant digit first. Its code is linear in the keys.

Before:
    a, b, ..., z = sort(a, b, ..., z), by each in turn
After:
    digits = u32[26,n] stack(z, ..., b, a), with their bits flipped so that they rise in the wanted order
    order = loop over i: the second result of sort(digits[i][order], order), by the first
    a, b, ..., z = a[order], b[order], ..., z[order]
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from hlow.analysis.sort_keys import Key, sort_keys
from hlow.backends.cpu import tuning
from hlow.codegen.sorting import sortable_bits
from hlow.ir import DType, Node, Op, Shape, build, make
from hlow.ir.dtypes import F32, S32, U32, U64
from hlow.ir.shapes import inverse_permutation, other_axes
from hlow.ir.slices import take, take_many

_Field = tuple[Node, int]  # u32s, and how many of their low bits are used


def sort_on_many_keys(node: Node) -> Node | None:
    (axis,), dims = node.attrs["dimensions"], node.operands[0].dims
    if not node.operands[0].shape.size or dims[axis] > S32.max or any(x.dtype.is_complex for x in node.operands):
        return None
    keys = sort_keys(node.attrs["to_apply"]) or []
    if sum(sortable_bits(key.function.root.dtype) for key in keys) <= tuning.SORT_MOST_KEY_BITS:
        return None
    axes, last = (*other_axes(len(dims), [axis]), axis), len(dims) - 1
    lines = [build.transpose(x, axes) for x in node.operands]
    digits = list(_packed(field for key in reversed(keys) for field in _fields(key, lines)))
    by_first = build.trace("by_first", [Shape(U32)] * 2 + [Shape(S32)] * 2, lambda a, b, *_: a < b)

    def by_one_digit(i: Node, order: Node, stacked: Node) -> list[Node]:
        digit = take_many(take(stacked, 0, i), last, order, batch=last)
        return [
            i + 1,
            build.element(make(Op.SORT, digit, order, dimensions=(last,), is_stable=True, to_apply=by_first), 1),
        ]

    start = [build.constant(0, S32), build.iota(lines[0].dims, last)]
    _, order = build.loop(start, lambda i, *_: i < len(digits), by_one_digit, [build.stack(digits, 0)])
    results = [build.transpose(take_many(x, last, order, batch=last), inverse_permutation(axes)) for x in lines]
    return build.tuple_unless_one(results)


def _fields(key: Key, lines: list[Node]) -> list[_Field]:
    """The key as an unsigned number that rises in the wanted order, low part first."""
    values = build.inline_elementwise(key.function, lines)
    assert values, "a sort key is elementwise"
    x, bits = values[0], sortable_bits(values[0].dtype)
    if x.dtype.is_float:
        x = build.reinterpret(x if x.dtype.bits >= 16 else build.convert(x, F32), DType.integer(bits, signed=True))
        x = build.select(x < 0, x ^ x.dtype.max, x)
    rising = build.convert(x, U64 if bits > 32 else U32) + (1 << (bits - 1) if x.dtype.is_signed else 0)
    rising = rising ^ ((1 << bits) - 1) if key.is_descending else rising
    if bits <= 32:
        return [(rising, bits)]
    return [(build.convert(half, U32), 32) for half in (rising, rising.apply(Op.SHIFT_RIGHT_LOGICAL, 32))]


def _packed(fields: Iterable[_Field]) -> Iterator[Node]:
    """Neighbours that fit share a digit."""
    (digit, used), *rest = fields
    for field, bits in rest:
        if used + bits > 32:
            yield digit
            digit, used = field, bits
        else:
            digit, used = digit | field.apply(Op.SHIFT_LEFT, used), used + bits
    yield digit
