"""The 128-bit counter behind `rng`. It lives on the device, so that drawing from it never waits for the host."""

from __future__ import annotations

from hlow.backends.gpu.emitters.strategy import Frame, Phase, Strategy
from hlow.codegen.random_state import draw
from hlow.ir import Node


def strategy(hero: Node) -> Strategy:
    """The one scratch array is the counter; the executor keeps it from run to run."""

    def emit(frame: Frame) -> None:
        draw(frame.scratch[0].pointer, frame.outputs[0].pointer, hero.attrs["delta"])

    return Strategy("random state", [Phase(emit, 1, 1)], [hero.shape])
