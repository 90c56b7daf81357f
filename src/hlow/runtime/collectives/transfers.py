"""Collectives in one process, where members use one another's buffers in place. In XLA: InProcessCommunicator.

Each member has a share of the work. In an all-reduce that is a piece of the array, which it reads from every operand,
reduces in registers, and writes to every result: a reduce-scatter and an all-gather in one pass. In any other
collective it is the member's own result, zeros and all. The last member to come to a small collective does every share,
which saves a meeting.
"""

from __future__ import annotations

import functools

from hlow.backends.cpu import tuning
from hlow.backends.cpu.runtime.abi import Slot
from hlow.indexing.rounding import ceil_div, power_above, round_up
from hlow.ir import Dims, DType, Op
from hlow.ir.dtypes import BY_TEXT, F32
from hlow.llvm.runtime_functions import WORD, RuntimeFunction, addresses_of
from hlow.llvm.structs import CACHE_LINE, Field, Struct, Words
from hlow.llvm.values import Value
from hlow.passes.sharding.primitives import Collective
from hlow.runtime.collectives.rendezvous import LEAVING, Clique, Group, Member, dismiss, meet, members_of, tag_for

_REDUCERS = {op.text: op for op in (Op.ADD, Op.MULTIPLY, Op.MAXIMUM, Op.MINIMUM, Op.AND, Op.OR, Op.XOR)}


class Transfer(Struct):
    """One collective. Its sizes are in bytes."""

    tag = Field()
    rows = Field()
    operand_row = Field()
    result_row = Field()
    is_all_reduce = Field()
    shares = Field()  # by device


class Share(Struct):
    """What a member does in each row: it joins, or reduces, the same part of some of its group's operands."""

    group = Field()
    first_source = Field()  # a place in the group
    source_count = Field()
    offset = Field()
    length = Field()
    reducer = Field()  # see `_reducer`; or 0


class Work(Struct):
    """A share, as it is being done."""

    transfer = Field()
    share = Field()
    place = Field()  # of its member in the group
    operands = Field()  # the group's addresses
    results = Field()
    task_bytes = Field()


def reduces(op: Op, dtype: DType) -> bool:
    return op is Op.ADD or (op in _REDUCERS.values() and not dtype.is_complex)


class LoadedTransfer:
    """While this lasts, `communicate` may be called on its `address`."""

    def __init__(self, collective: Collective, devices: int) -> None:
        alone = {(device,) for device in range(devices) if device not in collective.group_of}
        groups = {group: Words([len(group), *group]) for group in [*collective.groups, *alone]}
        shares = Words([0] * (devices * Share.nbytes // WORD))
        for group, words in groups.items():
            for place, device in enumerate(group):
                fields = {} if group in alone else _share_of(collective, group, place)
                Share.nth(shares.address, device).fill(group=words.address, **fields)
        rows, itemsize = collective.rows, BY_TEXT[collective.dtype].itemsize
        transfer = Transfer.new(rows=rows, is_all_reduce=collective.kind == "all-reduce", shares=shares.address)
        transfer.fill(operand_row=collective.size * itemsize // rows, result_row=collective.result.nbytes // rows)
        transfer.tag = tag_for(collective.text)
        self.address, self._memory = transfer.address, (transfer, shares, groups)


loaded_transfer = functools.lru_cache(maxsize=256)(LoadedTransfer)


def _share_of(collective: Collective, group: Dims, place: int) -> dict[str, int]:
    dtype, count = BY_TEXT[collective.dtype], len(group)
    row = collective.size * dtype.itemsize // collective.rows
    share = {"source_count": count, "length": row}
    match collective.kind:
        case "broadcast":
            share["source_count"] = 1
        case "permute":
            share |= {"first_source": (place - 1) % count, "source_count": place > 0 or group[0] in collective.rings}
        case "all-to-all" | "reduce-scatter":
            share |= {"offset": row // count * place, "length": row // count}
        case "all-reduce":
            piece = round_up(ceil_div(row, count), CACHE_LINE)
            share |= {"offset": piece * place, "length": max(0, min(piece, row - piece * place))}
    if collective.reducer:
        targets = count if collective.kind == "all-reduce" else 1
        share["reducer"] = _reducer(_REDUCERS[collective.reducer], dtype.real, count, targets)
    return share


def communicate(
    k: RuntimeFunction, address: Value, transfer_address: Value, operand: Value, result: Value, context: Value
) -> None:
    """Do a collective, unless the member gets a fault. With a program's `context`, idle workers of the pool help."""
    member, transfer = Member(address), Transfer(transfer_address)
    member.fill(group=Share.nth(transfer.shares, member.number).group, operand=operand, result=result)
    is_last = k.call(meet, address, transfer.tag).ne(0)
    k.return_if(member.fault.ne(0), 0)
    is_crowded = Clique(member.clique).is_crowded.ne(0)
    limit = k.choose(is_crowded, tuning.SMALL_CROWDED_COLLECTIVE_BYTES, tuning.SMALL_COLLECTIVE_BYTES)
    is_small = k.max(transfer.operand_row, transfer.result_row) * transfer.rows <= limit
    with k.when(is_last):
        with k.when(is_small):
            k.call(_do_shares, address, transfer_address, 1, 0)
        k.call(dismiss, address)
    with k.when(~is_small):
        k.call(_do_shares, address, transfer_address, 0, context)
        with k.when(k.call(meet, address, LEAVING).ne(0)):
            k.call(dismiss, address)


def _do_shares(k: RuntimeFunction, address: Value, transfer_address: Value, does_all: Value, context: Value) -> None:
    member, transfer, work = Member(address), Transfer(transfer_address), Work(k.stack(Work.nbytes // WORD))
    operands, results = (k.stack(Group(member.group).count) for _ in range(2))
    work.fill(transfer=transfer_address, operands=operands, results=results)
    with members_of(k, member) as (each, place):
        k.store(operands + place * WORD, each.operand)
        k.store(results + place * WORD, each.result)
    with members_of(k, member) as (each, place), k.when(does_all.ne(0) | each.address.eq(address)):
        share = Share.nth(transfer.shares, each.number)
        nbytes = share.length * transfer.rows
        work.fill(share=share.address, place=place, task_bytes=nbytes)
        with k.when(context.ne(0) & (nbytes > tuning.SERIAL_COPY_BYTES)):
            work.task_bytes = tuning.SERIAL_COPY_BYTES
            parallel_for, tasks = k.load(context + Slot.PARALLEL_FOR * WORD), (nbytes - 1) // work.task_bytes + 1
            k.call(parallel_for, context, k.address_of(_do_task), work.address, tasks)
        with k.otherwise():
            k.call(_do_task, work.address, 0, 0)
        with k.when(share.reducer.eq(0)):
            filled = share.source_count * share.length
            k.call("memset", each.result + filled, 0, transfer.result_row - filled)  # only ever in a lone row


def _do_task(k: RuntimeFunction, address: Value, number: Value, unused: Value) -> None:
    """Do a range of a share's bytes, which are counted through all rows."""
    work = Work(address)
    transfer, share = Transfer(work.transfer), Share(work.share)
    begin = number * work.task_bytes
    end = k.min(begin + work.task_bytes, share.length * transfer.rows)
    k.return_if(begin >= end, 0)
    with k.loop(begin // share.length, (end - 1) // share.length + 1) as row:
        start = k.max(begin - row * share.length, 0)
        length = k.min(end - row * share.length, share.length) - start
        read, written = row * transfer.operand_row + share.offset + start, row * transfer.result_row + start
        own = work.results + work.place * WORD
        with k.when(share.reducer.ne(0)):
            to_all = transfer.is_all_reduce.ne(0)
            targets = k.select(to_all, work.results, own)
            k.call(share.reducer, work.operands, read, targets, k.select(to_all, read, written), length)
        with k.otherwise(), k.loop(0, share.source_count) as i:
            source = k.load(work.operands + (share.first_source + i) * WORD)
            k.call("memcpy", k.load(own) + written + i * share.length, source + read, length)


@functools.cache
def _reducer(op: Op, dtype: DType, source_count: int, target_count: int) -> int:
    """The address of a function that combines arrays in the same tree as `tree_reduced`. A target may be a source."""
    wide = F32 if dtype.is_narrow_float and op is Op.ADD else dtype
    widest = tuning.COLLECTIVE_STEP_BYTES // wide.itemsize

    def combined(k: RuntimeFunction, sources: Value, count: int, offset: Value, lanes: int) -> Value:
        from hlow.codegen.convert import convert
        from hlow.codegen.elementwise import apply

        if count == 1:
            return convert(k.pointer(k.load(sources) + offset).load(dtype, lanes), wide)
        half = power_above(count) // 2
        left = combined(k, sources, half, offset, lanes)
        return apply(op, left, combined(k, sources + half * WORD, count - half, offset, lanes))

    def reduce(k: RuntimeFunction, sources: Value, read: Value, targets: Value, written: Value, length: Value) -> None:
        from hlow.codegen.convert import convert  # not needed if the cache has this

        middle = length - length % (widest * dtype.itemsize)
        for start, stop, lanes in (k.word(0), middle, widest), (middle, length, 1):
            with k.loop(start, stop, lanes * dtype.itemsize) as offset:
                value = convert(combined(k, sources, source_count, read + offset, lanes), dtype)
                with k.loop(0, target_count * WORD, WORD) as place:
                    k.pointer(k.load(targets + place) + written + offset).store(value)

    return addresses_of(reduce, optimise=True)[0]
