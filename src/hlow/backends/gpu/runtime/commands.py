"""A loaded plan: work on addresses, in loops and branches. `run` drives a step from the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hlow.system import cancellation

if TYPE_CHECKING:
    from hlow.backends.gpu.runtime.driver import Driver, Work

Bases = Sequence[int]  # one run's addresses: the scratch, the random counter, the constants, the inputs, the outputs
Place = tuple[int, int]  # which of the bases, and how many bytes on

_WORTH_A_GRAPH = 3  # tasks


class Task(NamedTuple):
    places: Sequence[Place]
    work: Work
    is_capturable: bool = True  # whether all that it does is to queue work on the device

    def run(self, driver: Driver, bases: Bases) -> None:
        self.work([bases[base] + offset for base, offset in self.places])


class Repeat(NamedTuple):
    trips: int
    body: Sequence[Step]

    @property
    def is_capturable(self) -> bool:
        return all(x.is_capturable for x in self.body)

    def run(self, driver: Driver, bases: Bases) -> None:
        for _ in range(self.trips):
            cancellation.check()
            run_each(self.body, driver, bases)


class Loop(NamedTuple):
    condition: Sequence[Step]
    predicate: Place
    body: Sequence[Step]

    @property
    def is_capturable(self) -> bool:
        return all(x.is_capturable for x in (*self.condition, *self.body))

    def run(self, driver: Driver, bases: Bases) -> None:
        run_each(self.condition, driver, bases)
        while _read(driver, bases, self.predicate, np.bool_):
            cancellation.check()
            run_each([*self.body, *self.condition], driver, bases)


class Choose(NamedTuple):
    choice: Place  # of an s32; out of range, it picks the last branch
    branches: Sequence[Sequence[Step]]

    @property
    def is_capturable(self) -> bool:
        return all(x.is_capturable for branch in self.branches for x in branch)

    def run(self, driver: Driver, bases: Bases) -> None:
        choice = _read(driver, bases, self.choice, np.uint32)
        run_each(self.branches[min(choice, len(self.branches) - 1)], driver, bases)


Step = Task | Repeat | Loop | Choose


def run_each(steps: Sequence[Step], driver: Driver, bases: Bases) -> None:
    for step in steps:
        step.run(driver, bases)


def with_graphs(steps: Sequence[Step], graph_of: Callable[[Sequence[Step]], Work], bases: int) -> list[Step]:
    """Each stretch that can be captured, as one task on all the bases. A loop that holds another kind stays."""

    def inner(steps: Sequence[Step]) -> list[Step]:
        return with_graphs(steps, graph_of, bases)

    made: list[Step] = []
    for is_capturable, group in groupby(steps, lambda step: step.is_capturable):
        stretch = list(group)
        if is_capturable and (len(stretch) >= _WORTH_A_GRAPH or not all(isinstance(x, Task) for x in stretch)):
            stretch = [Task([(base, 0) for base in range(bases)], graph_of(stretch), is_capturable=False)]
        for step in stretch:
            match step:
                case Repeat(trips, body):
                    step = Repeat(trips, inner(body))
                case Loop(condition, predicate, body):
                    step = Loop(inner(condition), predicate, inner(body))
                case Choose(choice, branches):
                    step = Choose(choice, list(map(inner, branches)))
            made.append(step)
    return made


def _read(driver: Driver, bases: Bases, place: Place, kind: type[np.generic]) -> int:
    scalar = np.empty((), kind)
    driver.download(scalar, bases[place[0]] + place[1])
    return int(scalar)
