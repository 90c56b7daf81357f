import sys

import numpy as np
import pytest

import hlow
from hlow.jax.xla_baseline import seconds_on_xla

pytest.importorskip("jax")

CALL = 'y = f32[2] custom-call(f32[2] parameter(0)), custom_call_target="unknown_to_xla"'


@pytest.mark.parametrize(
    "text, message", [(CALL, "XLA cannot run"), (CALL + ", custom_call_has_side_effect=true", "side effects")]
)
def test_what_cannot_be_raced_is_refused(text, message):
    with pytest.raises(hlow.UnsupportedError, match=message):
        seconds_on_xla(hlow.parse(text), [np.zeros(2, np.float32)])


def test_a_race_needs_jax(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(hlow.UnsupportedError, match=r"needs JAX: pip install"):
        seconds_on_xla(hlow.parse(CALL), [])
