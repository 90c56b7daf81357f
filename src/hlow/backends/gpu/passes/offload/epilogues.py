"""Epilogue fusion: the scale, side input, bias, activation and rounding that a library applies before it stores.

In XLA: part of GemmRewriter, and CudnnFusedConvRewriter.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from hlow.analysis.splats import splat_value
from hlow.backends.gpu.passes.offload.gelu import gelu_of
from hlow.backends.gpu.passes.offload.offers import Offer, Relayout
from hlow.ir import Computation, Node, Op
from hlow.ir.dtypes import F32, F64
from hlow.ir.shapes import strides_of


class Relaxations(NamedTuple):
    """How far a library's result may be from that of the instructions, done one by one."""

    may_approximate: bool  # as TF32 does. A library's GELU is promised to be no better
    may_skip_roundings: bool  # narrow floats round after every op, and a library rounds once


def extended(plain: Offer, within: Computation, taken: Collection[Node], relaxations: Relaxations) -> list[Offer]:
    """The offer, and then others that each fuse one more op into the epilogue."""
    offers, offer = [plain], plain
    while (longer := _with_next_op(offer, within, relaxations)) and longer.covered[-1] not in taken:
        if longer.description != offer.description:
            offers.append(longer)
        offer = longer
    return offers


def _with_next_op(offer: Offer, within: Computation, relaxations: Relaxations) -> Offer | None:
    last = offer.covered[-1]
    is_open = not offer.description.activation
    may_round_once = last.dtype in (F32, F64) or (last.dtype.is_narrow_float and relaxations.may_skip_roundings)
    may_compute = is_open and may_round_once
    if may_compute and relaxations.may_approximate and last.dtype is not F64 and (parts := gelu_of(last, within)):
        return replace(offer, covered=(*offer.covered, *parts)).described(activation="gelu")
    if len(within.users[last]) != 1:
        return None
    (user,) = within.users[last]
    offer = replace(offer, covered=(*offer.covered, user))
    match user.op:
        case Op.RESHAPE | Op.TRANSPOSE:
            move = Relayout(user.attrs.get("dimensions", tuple(range(len(last.dims)))), user.dims)
            return replace(offer, moves=(*offer.moves, move))
        case Op.CONVERT if last.dtype is F32 and user.dtype is offer.description.lhs.dtype:
            return _narrowed(offer)
        case Op.MAXIMUM if is_open and last.dtype.is_float:
            floor = splat_value(_other_operand(user, last))
            return offer.described(activation="relu") if floor == 0 and math.copysign(1, floor) > 0 else None
        case Op.MULTIPLY | Op.ADD | Op.SUBTRACT if may_compute:
            return _with_arithmetic(offer, last, user)
    return None


def _other_operand(binary: Node, one: Node) -> Node:
    left, right = binary.operands
    return right if left is one else left


def _narrowed(offer: Offer) -> Offer | None:
    """Round an f32 result to the operands' narrow type. The library reads addends in the type that it stores."""
    dtype, addends = offer.description.lhs.dtype, offer.operands[2:]
    if not all(x.op is Op.CONVERT and x.operands[0].dtype is dtype for x, _ in addends):
        return None
    operands = *offer.operands[:2], *[(x.operands[0], lay_out) for x, lay_out in addends]
    return replace(offer, operands=operands).described(result=offer.description.result._replace(dtype=dtype))


def _with_arithmetic(offer: Offer, last: Node, user: Node) -> Offer | None:
    other, so_far = _other_operand(user, last), offer.description
    is_bare = not (so_far.beta or so_far.has_bias)
    if user.op is Op.MULTIPLY:
        scale = _scale(other)
        return offer.described(alpha=scale) if scale and is_bare and so_far.alpha == 1 else None
    if user.op is Op.ADD:
        return _with_addend(offer, other, 1.0)
    if user.operands[0] is last:
        return _with_addend(offer, other, -1.0)
    return _with_addend(offer.described(alpha=-so_far.alpha), other, 1.0) if is_bare else None


def _scale(node: Node) -> float:
    """A constant factor, or 0 for none. A library skips what it is to multiply by zero, and would lose a NaN."""
    value = splat_value(node)
    return float(value) if value is not None and math.isfinite(value) else 0


def _with_addend(offer: Offer, addend: Node, beta: float) -> Offer | None:
    if addend.op is Op.BROADCAST:
        if beta != 1 or offer.description.has_bias or not _is_bias(offer, addend):
            return None
        return replace(offer, operands=(*offer.operands, (addend.operands[0], lambda x: x))).described(has_bias=True)
    if offer.description.beta:
        return None
    if addend.op is Op.MULTIPLY and _is_stored(addend.operands[0]) and (scale := _scale(addend.operands[1])):
        addend, beta = addend.operands[0], beta * scale
    operands = *offer.operands[:2], (addend, offer.as_stored), *offer.operands[2:]
    return replace(offer, operands=operands).described(beta=beta)


def _is_stored(x: Node) -> bool:
    """Whether it is in memory anyway, as it is or narrower. Any other value's scale fuses with what makes it."""
    return (x.operands[0] if x.op is Op.CONVERT else x).op is Op.PARAMETER


def _is_bias(offer: Offer, broadcast: Node) -> bool:
    """Whether a broadcast's operand runs, in order, along just the axis that the library's result has last."""
    length, stride, dims = offer.description.result.dims[offer.description.bias_axis], 1, offer.stored
    for move in offer.moves:
        moved = [(dims[d], strides_of(dims)[d]) for d in move.order]
        if list(move.order) != sorted(move.order):
            if (length, stride) not in moved:
                return False
            stride = math.prod(n for n, _ in moved[moved.index((length, stride)) + 1 :])
        dims = move.dims
    source, strides = broadcast.operands[0].dims, strides_of(dims)
    pairs = zip(broadcast.attrs["dimensions"], strides_of(source))
    return math.prod(source) == length and all(dims[d] == 1 or strides[d] == n * stride for d, n in pairs)
