"""A CPU program as one member of a clique: its collectives go straight to `communicate`, with no Python."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

from hlow.backends.cpu.runtime.abi import RunStatus, Slot
from hlow.backends.cpu.runtime.blas_threads import BLAS
from hlow.backends.cpu.runtime.context import settings_of
from hlow.backends.cpu.runtime.invocation import ALARM, call_host, is_main_thread, status_of_python
from hlow.backends.cpu.runtime.loader import LoadedProgram
from hlow.errors import ExecutionError, Span
from hlow.ir import Computation
from hlow.ir.dtypes import S32, U32
from hlow.llvm.runtime_functions import WORD, RuntimeFunction, address_of
from hlow.llvm.structs import Field, Struct, Words
from hlow.llvm.values import Value
from hlow.passes.sharding.primitives import COLLECTIVE, NUMBER, Collective
from hlow.runtime.collectives.rendezvous import Clique, Fault, Member, check_signals, give_turn, take_turn
from hlow.runtime.collectives.transfers import communicate, loaded_transfer

_FOREIGN, _NUMBER = 0, 1  # in place of a Transfer's address
FAULTS = {
    Fault.ANOTHER_FAILED: "another replica has failed",
    Fault.ABSENT_HAS_ENDED: "this collective needs replica {}, which has ended",
    Fault.ABSENT_WAITS_ELSEWHERE: "this collective needs replica {}, which waits in another",
}


class Replication(Struct):
    """What a loaded program needs to run on several devices."""

    run = Field()  # the program's own
    count = Field()
    transfers = Field()  # for each request
    raiser = Field()  # `_raise_fault`


class ThreadLocals(Struct):
    member_key = Field()  # of the address of the Member that a thread runs


THREAD_LOCALS = ThreadLocals.singleton()
ctypes.CDLL(None).pthread_key_create(ctypes.c_void_p(THREAD_LOCALS.field_address("member_key")), None)


def replicate(program: LoadedProgram, requests: Sequence[Computation], count: int) -> None:
    """From now on, only the thread of a member may call the program."""
    targets = [request.root.attrs.get("custom_call_target") for request in requests]
    configs = {i: x.root.attrs["backend_config"] for i, x in enumerate(requests) if targets[i] == COLLECTIVE}
    transfers = {i: loaded_transfer(Collective.read(config), count) for i, config in configs.items()}
    others = [_NUMBER if target == NUMBER else _FOREIGN for target in targets]
    table = Words(transfers[i].address if i in transfers else other for i, other in enumerate(others))
    raiser = functools.partial(_raise_fault, [request.root.span for request in requests])
    replication = Replication.new(run=program.settings.run, count=count, transfers=table.address, raiser=id(raiser))
    program.settings.fill(run=address_of(_run_and_raise), replication=replication.address)
    program.keep(replication, transfers, table, raiser)


def fault_of(member: Member, span: Span | None = None) -> ExecutionError:
    return ExecutionError(FAULTS[Fault(member.fault)].format(member.absent), span)


def _raise_fault(spans: Sequence[Span | None], address: int, names_replica: int) -> None:
    member = Member(address)
    error = fault_of(member, None if member.fault == Fault.ANOTHER_FAILED else spans[member.request])
    if names_replica:
        error.message = f"replica {member.number}: {error.message}"
    raise error


def run_member(k: RuntimeFunction, context: Value, inputs: Value, outputs: Value, scratch: Value) -> Value:
    """In place of the program's `run`. It gives HOST_ERROR for a fault too, but raises nothing for one."""
    member = Member(k.call("pthread_getspecific", THREAD_LOCALS.seen_by(k).member_key))
    asked = Clique(member.clique).field_address("is_asked")
    slots = {
        Slot.MEMBER: member.address,
        Slot.CALL_HOST: k.address_of(_call_host),
        Slot.POLL: k.address_of(_poll),
        Slot.CANCEL: k.choose(is_main_thread(k), ALARM.seen_by(k).field_address("is_due"), asked),
    }
    for slot, word in slots.items():
        k.store(context + slot * WORD, word)
    member.is_counted = settings_of(k, context).is_brief.eq(0)
    k.call(take_turn, member.address)
    run = Replication(settings_of(k, context).replication).run
    status = k.call(run, context, inputs, outputs, scratch, returns=S32)
    k.call(give_turn, member.address)
    return status


def _run_and_raise(k: RuntimeFunction, context: Value, inputs: Value, outputs: Value, scratch: Value) -> None:
    status, member = k.call(run_member, context, inputs, outputs, scratch), _member_of(k, context)
    k.return_if(member.fault.eq(Fault.NONE), status)
    k.return_(status_of_python(k, Replication(settings_of(k, context).replication).raiser, member.address, 0))


def _call_host(k: RuntimeFunction, context: Value, request: Value, addresses: Value) -> Value:
    member = _member_of(k, context)
    transfer = k.load(Replication(settings_of(k, context).replication).transfers + request * WORD)
    with k.when(transfer.eq(_NUMBER)):
        k.store(k.load(addresses), member.number, U32)
        k.return_(RunStatus.OK)
    with k.when(transfer.eq(_FOREIGN)):  # it may wait for anything, even for another member
        k.call(give_turn, member.address)
        status = k.call(call_host, context, request, addresses)
        k.call(take_turn, member.address)
        k.return_(status)
    member.request = request
    k.call(communicate, member.address, transfer, k.load(addresses), k.load(addresses + WORD), context)
    return _status_of(k, member)


def _poll(k: RuntimeFunction, context: Value) -> Value:
    member = _member_of(k, context)
    clique = Clique(member.clique)
    running = k.call("pthread_getspecific", THREAD_LOCALS.seen_by(k).member_key)
    with k.when(running.eq(member.address)):  # not on a worker of the pool
        k.call(check_signals, member.address)
        # A parallel loop may hold the BLAS, which the others would then wait for with every turn taken.
        with k.when(clique.first_queued.ne(0) & BLAS.seen_by(k).users.eq(0)):
            k.call(give_turn, member.address)
            k.call(take_turn, member.address)
    with k.when(clique.has_failed.ne(0)):
        member.fault = Fault.ANOTHER_FAILED
    return _status_of(k, member)


def _member_of(k: RuntimeFunction, context: Value) -> Member:
    return Member(k.load(context + Slot.MEMBER * WORD))


def _status_of(k: RuntimeFunction, member: Member) -> Value:
    return k.choose(member.fault.eq(Fault.NONE), RunStatus.OK, RunStatus.HOST_ERROR)
