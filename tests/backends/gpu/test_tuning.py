"""The table of launch sizes, and the mechanics of the benchmark that sweeps it."""

import dataclasses
import importlib
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.gpu_programs import CASES, check, code_for, simulator

from hlow.backends.gpu.backend import BACKEND
from hlow.backends.gpu.targets import SM_90
from hlow.backends.gpu.tuning import Tuning

FIELDS = [field.name for field in dataclasses.fields(Tuning)]


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    with mock.patch.dict(os.environ):  # race.py sets some
        return importlib.import_module("gpu_tuning")


@pytest.mark.parametrize("field", FIELDS)
def test_each_field_changes_the_kernels_of_the_first_workload_that_it_is_swept_on(field, benchmark):
    class Hollow(benchmark.Data):
        """Arrays of a GPU's sizes that take no memory."""

        def normal(self, *shape, dtype=np.float32, scale=1):
            return np.broadcast_to(np.zeros((), dtype), shape)

        def integers(self, below, *shape, dtype=np.int32):
            return self.normal(*shape, dtype=dtype)

    values, (name, *_) = benchmark.SWEEPS[field]
    text = str(benchmark.lowered(name, Hollow(gpu=True, jitter=None))[0])
    targets = [dataclasses.replace(SM_90, tuning=Tuning(**{field: value})) for value in (values[0], values[-1])]
    assert getattr(Tuning(), field) in values
    assert code_for(text, targets[0]).text != code_for(text, targets[1]).text


@pytest.mark.parametrize("end", [0, -1], ids=["least", "greatest"])
@pytest.mark.parametrize("name", ["loop of odd size", "columns", "softmax", "transpose", "scan", "top-k", "histogram"])
def test_kernels_are_right_at_the_ends_of_the_sweep(name, end, benchmark):
    tuning = Tuning(**{field: values[end] for field, (values, _) in benchmark.SWEEPS.items()})
    check(CASES[name], simulator(dataclasses.replace(CASES[name].target(SM_90), tuning=tuning)))


def test_a_sweep_keeps_only_clear_gains_with_right_results(benchmark, capsys):
    def seconds(name, tuning):
        if tuning.threads == 128:
            raise ValueError("WRONG result")
        return {256: 1, 512: 0.9}[tuning.threads] * {1: 2, 4: 0.99, 16: 1, 64: 1}[tuning.waves]

    assert benchmark.sweep(seconds, ["threads", "waves"]) == Tuning(threads=512)
    assert "128  FAIL WRONG result" in capsys.readouterr().out


def test_the_benchmark_runs_each_value_on_the_simulator(benchmark, capsys, monkeypatch):
    driver, loaded = BACKEND.driver_of("cuda-sim"), []
    load = driver.load
    monkeypatch.setattr(driver, "load", lambda text, kernels: loaded.append(text) or load(text, kernels))
    monkeypatch.setattr(benchmark.race, "seconds_per_call", lambda *_: 1.0)
    benchmark.main(["--device", "cuda-sim", "--match", "transpose_side", "--shrink", "32"])
    printed = capsys.readouterr().out
    assert printed.endswith(f"\n{Tuning()}\n") and "FAIL" not in printed
    assert len(set(loaded)) == 4 and driver.target.tuning == Tuning()
