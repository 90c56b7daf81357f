"""Where the devices of one process wait for one another, and for a processor. In XLA: Rendezvous.

The devices of one run are the *members* of a *clique*. One that waits spins for a short while, and then sleeps.

A clique with more members than there are processors is *crowded*. A member then needs a *turn* to run machine code.
It gives the turn up to wait, to call other code, and in a loop once another has queued for long. Nobody is woken who
would only wait again: a member whose collective is done goes straight to the queue.

The clique's mutex guards everything here. Only atomic fields are read without it.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import TypeVar

from hlow.backends.cpu import tuning
from hlow.backends.cpu.runtime.abi import RunStatus
from hlow.backends.cpu.runtime.invocation import ALARM, is_main_thread, poll
from hlow.backends.cpu.runtime.thread_pool import PTHREAD_OBJECT, count_running, now, pause
from hlow.ir.dtypes import S32
from hlow.llvm.runtime_functions import WORD, RuntimeFunction, Word
from hlow.llvm.structs import CACHE_LINE, Bytes, Field, Struct
from hlow.llvm.values import Value

LEAVING = -1  # the tag of the meeting that ends a collective. A failure does not break it, since others' memory is read
_BILLION = 1_000_000_000
_Count = TypeVar("_Count", int, Value)


class State(IntEnum):
    RUNNING = 0
    SPINNING = 1
    ASLEEP = 2
    QUEUED = 3  # for a turn


class Fault(IntEnum):
    """Why a member cannot go on."""

    NONE = 0
    ANOTHER_FAILED = 1
    ABSENT_HAS_ENDED = 2
    ABSENT_WAITS_ELSEWHERE = 3


class Group(Struct):
    count = Field()
    numbers = Bytes(0)


class Member(Struct):
    state = Field(atomic=True)
    tag = Field()  # of the meeting that it waits at, or 0
    group = Field()
    operand = Field()
    result = Field()
    request = Field()  # of its program, the latest collective
    fault = Field()
    absent = Field()  # the number of the member that the fault names
    has_ended = Field()
    is_interrupted = Field()  # a signal's exception is set on its thread
    takes_turns = Field()
    is_counted = Field()  # by the thread pool, as a running caller
    next = Field()  # in the queue
    number = Field()
    clique = Field()
    wakeup = Bytes(PTHREAD_OBJECT)
    end = Bytes(0, align=CACHE_LINE)


class Clique(Struct):
    count = Field()
    is_crowded = Field()
    has_failed = Field(atomic=True)
    is_asked = Field(S32)  # the flag that makes loops poll
    first_queued = Field(atomic=True)
    last_queued = Field()
    free_turns = Field()
    stuck = Field(align=CACHE_LINE)  # members that have ended, or wait for one that has not come
    ended = Field(atomic=True)
    mutex = Bytes(PTHREAD_OBJECT)
    members = Bytes(0, align=CACHE_LINE)

    def member(self, number: Word) -> Member:
        return Member.nth(self.members, number)


def clique_bytes(count: _Count) -> _Count:
    return count * Member.nbytes + Clique.nbytes


def open_clique(k: RuntimeFunction, address: Value, count: Value, processors: Value) -> None:
    clique = Clique(address)
    k.call("memset", address, 0, clique_bytes(count))
    clique.fill(count=count, is_crowded=count > processors, free_turns=processors)
    k.call("pthread_mutex_init", clique.mutex, 0)
    with k.loop(0, count) as number:
        clique.member(number).fill(number=number, clique=address)
        k.call("pthread_cond_init", clique.member(number).wakeup, 0)


# Meetings.


def tag_for(text: str) -> int:
    """Members meet if their tags are equal, and must then have the same group."""
    return 1 + int(hashlib.sha256(text.encode()).hexdigest()[:15], 16)


def meet(k: RuntimeFunction, address: Value, tag: Value) -> Value:
    """Wait for the member's group, or for a fault. The last to come gets 1 at once, and must `dismiss` the others."""
    member = Member(address)
    clique, is_last = Clique(member.clique), k.variable(k.word(0))
    may_fail = tag.ne(LEAVING)
    with _locked(k, clique):
        with k.when(may_fail & clique.has_failed.ne(0)):
            member.fault = Fault.ANOTHER_FAILED
        with k.otherwise():
            member.tag = tag
            clique.stuck += k.word(may_fail)
            is_last.set(k.word(k.call(_absent_member, address).eq(0)))
            with k.when(is_last.get().ne(0)):
                with members_of(k, member) as (each, _):
                    each.tag = 0
                clique.stuck -= k.choose(may_fail, Group(member.group).count, 0)
            with k.otherwise():
                member.state = State.SPINNING
                k.call(_break_deadlock, clique.address)
    k.call(_wait, address)
    return is_last.get()


def dismiss(k: RuntimeFunction, address: Value) -> None:
    with _locked(k, Clique(Member(address).clique)), members_of(k, Member(address)) as (each, _):
        k.call(_resume, each.address)


@contextmanager
def members_of(k: RuntimeFunction, member: Member) -> Iterator[tuple[Member, Value]]:
    """Emit a loop over a member's group, with each one's place in it."""
    clique, group = Clique(member.clique), Group(member.group)
    with k.loop(0, group.count) as place:
        yield clique.member(k.load(group.numbers + place * WORD)), place


def _absent_member(k: RuntimeFunction, address: Value) -> None:
    with members_of(k, Member(address)) as (each, _):
        k.return_if(each.tag.ne(Member(address).tag), each.address)


# Ends and failures.


def end(k: RuntimeFunction, address: Value) -> None:
    """After this, the clique's memory may go at any moment."""
    member = Member(address)
    clique = Clique(member.clique)
    with _locked(k, clique):
        member.has_ended = 1
        clique.fill(stuck=clique.stuck + 1, ended=clique.ended + 1)
        k.call(_break_deadlock, clique.address)
        with k.when(clique.ended.eq(clique.count)):
            k.call("pthread_cond_signal", clique.member(0).wakeup)


def join(k: RuntimeFunction, address: Value) -> None:
    """On the first member's thread, wait until all have ended."""
    clique = Clique(address)
    with k.when(clique.is_crowded.eq(0)):
        spin_until(k, lambda: clique.ended.eq(clique.count))
    with _locked(k, clique), k.repeat() as leave_if:
        leave_if(clique.ended.eq(clique.count))
        k.call(_doze, clique.member(0).address)


def fail(k: RuntimeFunction, address: Value) -> None:
    """Stop every member, at the collective that it waits at or at its next collective or loop."""
    clique = Clique(address)
    with _locked(k, clique):
        clique.fill(has_failed=1, is_asked=1)
        with k.loop(0, clique.count) as number, k.when(clique.member(number).tag > 0):
            _turn_away(k, clique.member(number), Fault.ANOTHER_FAILED)


def check_signals(k: RuntimeFunction, address: Value) -> None:
    member = Member(address)
    is_due = is_main_thread(k) & ALARM.seen_by(k).is_due.ne(0) & member.is_interrupted.eq(0)
    with k.when(is_due), k.when(k.call(poll, 0).ne(RunStatus.OK)):
        member.is_interrupted = 1
        k.call(fail, member.clique)


def _break_deadlock(k: RuntimeFunction, address: Value) -> None:
    """If no member can go on, the first that waits gets a fault."""
    clique = Clique(address)
    k.return_if(clique.stuck < clique.count, 0)
    with k.loop(0, clique.count) as number, k.when(clique.member(number).tag > 0):
        member = clique.member(number)
        absent = Member(k.call(_absent_member, member.address))
        member.absent = absent.number
        has_ended = absent.has_ended.ne(0)
        _turn_away(k, member, k.choose(has_ended, Fault.ABSENT_HAS_ENDED, Fault.ABSENT_WAITS_ELSEWHERE))
        k.return_(0)


def _turn_away(k: RuntimeFunction, member: Member, fault: Word) -> None:
    member.fill(tag=0, fault=fault)
    Clique(member.clique).stuck -= 1
    k.call(_resume, member.address)


# Turns.


def take_turn(k: RuntimeFunction, address: Value) -> None:
    member = Member(address)
    clique = Clique(member.clique)
    with k.when(clique.is_crowded.ne(0)), _locked(k, clique):
        member.fill(takes_turns=1, state=State.ASLEEP)
        k.call(_resume, address)
        _sleep(k, member)


def give_turn(k: RuntimeFunction, address: Value) -> None:
    member = Member(address)
    clique = Clique(member.clique)
    with k.when(clique.is_crowded.ne(0)), _locked(k, clique):
        member.takes_turns = 0
        k.call(_pass_turn, clique.address)


def _pass_turn(k: RuntimeFunction, address: Value) -> None:
    clique = Clique(address)
    first = Member(clique.first_queued)
    clique.is_asked = clique.has_failed
    with k.when(first.address.eq(0)):
        clique.free_turns += 1
    with k.otherwise():
        clique.first_queued = first.next
        _wake(k, first)


def _resume(k: RuntimeFunction, address: Value) -> None:
    member = Member(address)
    clique = Clique(member.clique)
    with k.when(member.state.ne(State.ASLEEP)):
        member.state = State.RUNNING
        k.return_(0)
    with k.when(member.takes_turns <= clique.free_turns):
        clique.free_turns -= member.takes_turns
        _wake(k, member)
        k.return_(0)
    member.fill(state=State.QUEUED, next=0)
    with k.when(clique.first_queued.eq(0)):
        clique.first_queued = address
    with k.otherwise():
        Member(clique.last_queued).next = address
    clique.last_queued = address


def _wake(k: RuntimeFunction, member: Member) -> None:
    member.state = State.RUNNING
    k.call("pthread_cond_signal", member.wakeup)


# Waiting.


def _wait(k: RuntimeFunction, address: Value) -> None:
    member = Member(address)
    clique = Clique(member.clique)
    with k.when(member.takes_turns.eq(clique.is_crowded)):  # it has a processor to itself
        spin_until(k, lambda: member.state.eq(State.RUNNING) | clique.first_queued.ne(0))
    k.return_if(member.state.eq(State.RUNNING), 0)
    with _locked(k, clique), k.when(member.state.ne(State.RUNNING)):
        member.state = State.ASLEEP
        with k.when(member.takes_turns.ne(0)):
            k.call(_pass_turn, clique.address)
        _sleep(k, member)


def _sleep(k: RuntimeFunction, member: Member) -> None:
    with k.when(member.state.ne(State.RUNNING)):
        count_running(k, -member.is_counted)  # a worker may have its processor, and help those that it waits for
        with k.repeat() as leave_if:
            leave_if(member.state.eq(State.RUNNING))
            k.call(_doze, member.address)
        count_running(k, member.is_counted)


def _doze(k: RuntimeFunction, address: Value) -> None:
    """Sleep until woken, or until it is time to ask for a turn and to look for Ctrl-C."""
    member, deadline = Member(address), k.stack(2)
    clique = Clique(member.clique)
    k.call("clock_gettime", time.CLOCK_REALTIME, deadline)
    nanoseconds = k.load(deadline + WORD) + tuning.POLL_MICROSECONDS * 1000
    k.store(deadline, k.load(deadline) + nanoseconds // _BILLION)
    k.store(deadline + WORD, nanoseconds % _BILLION)
    k.return_if(k.call("pthread_cond_timedwait", member.wakeup, clique.mutex, deadline, returns=S32).eq(0), 0)
    with k.when(member.state.eq(State.QUEUED)):
        clique.is_asked = 1
    k.call("pthread_mutex_unlock", clique.mutex)
    k.call(check_signals, address)
    k.call("pthread_mutex_lock", clique.mutex)


def spin_until(k: RuntimeFunction, condition: Callable[[], Value]) -> None:
    """Emit a spin-wait that gives up after a short while."""
    deadline = k.variable(k.word(0))
    with k.repeat() as leave_if:
        with k.loop(0, tuning.SPINS_PER_YIELD):
            leave_if(condition())
            pause(k)
        k.call("sched_yield")  # the one that it waits for may want this very processor
        moment = k.call(now)
        deadline.set(k.choose(deadline.get().eq(0), moment + tuning.SPIN_NANOSECONDS, deadline.get()))
        leave_if(moment > deadline.get())


@contextmanager
def _locked(k: RuntimeFunction, clique: Clique) -> Iterator[None]:
    mutex = clique.mutex
    k.call(_lock, mutex)
    yield
    k.call("pthread_mutex_unlock", mutex)


def _lock(k: RuntimeFunction, mutex: Value) -> None:
    """Members come at nearly the same moment, and a mutex alone would put the second to sleep."""
    with k.loop(0, tuning.SPINS_PER_YIELD):
        k.return_if(k.call("pthread_mutex_trylock", mutex, returns=S32).eq(0), 0)
        pause(k)
    k.call("pthread_mutex_lock", mutex)
