"""Waiting for what another thread is sure to do."""

import time


def wait_until(condition):
    deadline = time.monotonic() + 120  # only so that a failure is not a hang
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)
