import re
from pathlib import Path

import numpy as np
import pytest
from support.collectives import reducer
from support.ranks import launch, needs_mpi

pytestmark = needs_mpi

SUM = f"x = f32[2] parameter(0)  y = all-reduce(x), {reducer('add', np.float32)}"
PRELUDE = f"""
import os, sys, numpy as np, hlow
from mpi4py import MPI
from support import collectives
rank, n, SUM, x = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, {SUM!r}, np.float32([1, 2])
"""

# An abort runs no exit handler, so the lines that led to it would not count as covered.
SAVING_COVERAGE = """
from hlow.runtime.collectives import mpi
if measuring := "coverage" in sys.modules and sys.modules["coverage"].Coverage.current():
    mpi._abort = lambda process, abort=mpi._abort: (measuring.save(), abort(process))
"""

EVERY_COLLECTIVE = """
cases = collectives.cases(n)
for device, deterministic in ("cpu", False), ("cuda-sim", False), ("cpu", True):
    run = hlow.compile(collectives.program(cases), device, deterministic=deterministic)
    collectives.check(cases, rank, run(*collectives.arguments(cases, rank)))
print("checked;")
"""

SEVERAL_ON_A_RANK = """
from hlow.api.executable import replica_on
from hlow.runtime.collectives.mpi import Member, world
from hlow.runtime.collectives.replicas import Replicas
from hlow.runtime.collectives.spread import Spread

cases = collectives.cases(4)
module = hlow.parse(collectives.program(cases))
for owners in (0, 0, 1, 1), (1, 0, 1, 1):
    spread = Spread(world(), [Member(owner, number) for number, owner in enumerate(owners)], [None] * 4)
    run = replica_on(module, "interpreter", (), hlow.Options(), Replicas(module, 4, spread))
    results = spread.run([lambda own=own: run(*collectives.arguments(cases, own)) for own in spread.own])
    for own, each in zip(spread.own, results, strict=True):
        collectives.check(cases, own, each)
print("checked;")
"""

ON_A_MOCK_OF_NCCL = """
from hlow.runtime.collectives import nccl
from support import mock_nccl

sys.modules["nccl.bindings.nccl"], gpu = mock_nccl, nccl.gpu_behind
assert not nccl.joins([gpu("cuda:0"), gpu("cuda:0")]) and not nccl.joins([gpu("cuda:1"), gpu("cpu")])
nccl.gpu_behind = lambda device: gpu(f"cuda:{rank}")
run = hlow.compile(collectives.program(cases), "cuda-sim")
collectives.check(cases, rank, run(*collectives.arguments(cases, rank)))
assert mock_nccl.USED == {"all_reduce", "all_gather", "allto_all", "broadcast", "group_end"}
print("checked;")
"""

REFUSALS = """
def refused(*arguments, **options):
    try:
        hlow.compile(*arguments, **options)
    except hlow.HlowError as error:
        return error.message

assert "different programs" in refused(SUM + f"  z = add(y, f32[2] constant({{1, {rank}}}))")
assert "different programs, or counts" in refused(SUM, replicas=2 + rank)
assert "as 3 replicas, but mpiexec started 2" in refused(SUM, replicas=3)
assert "miss replica 1" in refused(SUM + ", replica_groups={{0}}")
if rank == 0:
    assert hlow.compile("y = negate(f32[2] parameter(0))")(x)[0][1] == -2  # it needs no other rank
assert hlow.compile(SUM)(x)[0][1] == 4
print("checked;")
"""

OVERLAP = """
import threading
from hlow.runtime.collectives.communicator import Communicator

has_worked, complete = threading.Event(), Communicator._complete
hlow.register_custom_call("work", lambda x: has_worked.set() or x)
add = collectives.reducer("add", np.float32)
run = hlow.compile(f'''
    s = f32[40000] all-reduce-start(f32[40000] parameter(0)), {add}
    w = f32[2] custom-call(f32[2] parameter(1)), custom_call_target="work"
    z = all-reduce(w), {add}
    ROOT t = tuple(f32[40000] all-reduce-done(s), z)''')
big = np.arange(40000, dtype=np.float32)
Communicator._complete = lambda *arguments: has_worked.wait() and complete(*arguments)
y, z = run(big * (rank + 1), x)
assert (y == 3 * big).all() and (z == 2 * x).all()
print("checked;")
"""


@pytest.mark.parametrize(
    ("count", "script"),
    [(2, EVERY_COLLECTIVE + SEVERAL_ON_A_RANK + REFUSALS + OVERLAP), (4, EVERY_COLLECTIVE + ON_A_MOCK_OF_NCCL)],
    ids=["2", "4"],
)
def test_on_real_processes(count, script):
    job = launch(count, "-c", PRELUDE + script)
    assert (job.returncode, job.stderr) == (0, ""), job.stdout
    assert job.stdout.count("checked;") == count * script.count("checked;")


@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        ("run(x[:1])", "rank 1 failed: argument arg0 must be float32[2]"),
        ("1 / 0", "rank 1 failed: ZeroDivisionError"),
        ("sys.exit(0)", "rank 1 has exited, and rank 0 still needs it"),
        ("other(x)", "the ranks have come to different collectives"),
        ("os.kill(os.getpid(), 9)", "BAD TERMINATION"),
    ],
)
def test_a_mishap_on_one_rank_stops_the_other(mishap, message):
    script = f"run, other = hlow.compile(SUM), hlow.compile(SUM + ' z = negate(y)')\nrun(x)\nif rank: {mishap}\nrun(x)"
    job = launch(2, "-c", PRELUDE + SAVING_COVERAGE + script)
    assert job.returncode != 0
    assert message in job.stdout + job.stderr


def test_a_rank_that_is_busy_when_another_fails_has_time_to_say_so():
    script = "import time\nrun = hlow.compile(SUM, 'interpreter')\nassert rank == 0\ntime.sleep(2)\nrun(x)"
    job = launch(2, "-c", PRELUDE + SAVING_COVERAGE + script)
    assert job.returncode != 0 and "rank 1 failed: AssertionError" in job.stderr, job


def test_an_error_before_a_rank_joins_ends_the_job():
    job = launch(2, "-c", f"import os, hlow\nassert os.environ['PMI_RANK'] == '0', 'no data'\nhlow.compile({SUM!r})")
    assert job.returncode != 0
    assert "no data" in job.stderr
    assert "TIMED OUT" not in job.stdout


@pytest.mark.parametrize("start", ["", "from mpi4py import MPI"], ids=["before MPI starts", "after"])
@pytest.mark.parametrize(
    ("mishap", "seconds", "message"),
    [("sys.exit(0)", 0, "has exited without joining"), ("time.sleep(1000)", 1, "has not joined the job after 1 s")],
)
def test_a_rank_that_never_joins_ends_the_job(monkeypatch, start, mishap, seconds, message):
    monkeypatch.setenv("HLOW_JOIN_SECONDS", str(seconds))
    script = f"import os, sys, time, hlow\n{start}\nif os.environ['PMI_RANK'] == '1': {mishap}\nhlow.compile({SUM!r})"
    job = launch(2, "-c", script)
    assert job.returncode != 0 and message in job.stderr, job


@pytest.mark.parametrize("start", ["", "from mpi4py import MPI"], ids=["before MPI starts", "after"])
def test_ranks_that_need_no_other_may_end_at_any_time(start):
    job = launch(3, "-c", f"import os, time, hlow\n{start}\ntime.sleep(int(os.environ['PMI_RANK']) / 4)")
    assert (job.returncode, job.stdout, job.stderr) == (0, "", "")


def test_a_late_rank_is_waited_for():
    script = f"import os, time, hlow\ntime.sleep(3 * int(os.environ['PMI_RANK']))\nhlow.compile({SUM!r}, 'interpreter')"
    job = launch(2, "-c", script)
    assert (job.returncode, job.stdout, job.stderr) == (0, "", "")


def test_the_command_runs_a_replica_on_each_rank(tmp_path):
    (tmp_path / "sum.hlo").write_text(SUM)
    np.save(tmp_path / "x0.npy", np.float32([1, 2]))
    arguments = "-m", "hlow", "run", "sum.hlo", "x{replica}.npy", "-o", "y.npz"
    job = launch(2, *arguments, cwd=tmp_path)
    assert job.returncode != 0
    assert "rank 1 failed: cannot read x1.npy" in job.stderr
    np.save(tmp_path / "x1.npy", np.float32([10, 20]))
    assert launch(2, *arguments, cwd=tmp_path).returncode == 0
    assert [np.load(tmp_path / f"y.{rank}.npz")["out0"].tolist() for rank in (0, 1)] == [[11, 22]] * 2


def test_data_parallel_training_has_the_losses_of_one_process():
    example = Path(__file__).parents[3] / "examples" / "data_parallel.py"
    jobs = [launch(count, example, "--steps=6", "--batch=64", "--width=160") for count in (1, 2)]
    alone, shared = ([float(x) for x in re.findall(r"loss (\S+)", job.stdout)] for job in jobs)
    assert len(alone) == 6 and alone[-1] < alone[0], jobs
    assert shared == pytest.approx(alone, rel=1e-4), jobs
