"""What a container allows, read from copies of the files in which Linux says so."""

import os

import pytest

from hlow.system.resources import swap_space, usable_memory, usable_threads


def system(root, listed, files):
    for name, text in {"proc/self/cgroup": listed, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(text + "\n"))
    return root


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    "listed, files, threads",
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "600000 100000"}, 4),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 16),
        ("0::/caf\udce9", {"cpu.max": "200000 100000"}, 2),
        ("4:pids:/a\n3:cpu,x:/a", version_1("cpu,x/a", 200_000), 2),
        ("3:cpu:/seen/from/outside", version_1("cpu", 500_000), 5),
        ("3:cpuacct,cpu:/", version_1("cpu", 300_000), 3),
        ("3:cpu:/", version_1("cpu", -1), 16),
        ("", {}, 16),
    ],
)
def test_a_quota_limits_the_threads(tmp_path, monkeypatch, listed, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(16)), raising=False)
    assert usable_threads(system(tmp_path, listed, files)) == threads


@pytest.mark.parametrize(("ranks", "allowed", "threads"), [(4, 16, 4), (4, 2, 2), (2, 8, 8), (3, 16, 5), (32, 16, 1)])
def test_a_machines_ranks_share_its_processors(tmp_path, monkeypatch, ranks, allowed, threads):
    monkeypatch.setenv("MPI_LOCALNRANKS", str(ranks))
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(allowed)), raising=False)
    assert usable_threads(tmp_path) == threads


@pytest.mark.parametrize(
    "listed, files",
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000000"}),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": "5000000", "memory/memory.limit_in_bytes": str(1 << 62)}),
    ],
)
def test_a_quota_limits_the_memory(tmp_path, listed, files):
    assert usable_memory(tmp_path) > 1 << 28
    assert usable_memory(system(tmp_path, listed, files)) == 5_000_000


def test_swap_is_known_only_where_the_system_tells(tmp_path):
    assert swap_space(system(tmp_path, "", {})) is None
    (tmp_path / "proc/meminfo").write_text("SwapCached:  1 kB\nSwapTotal:       2048 kB\n")
    assert swap_space(tmp_path) == 2 << 20
