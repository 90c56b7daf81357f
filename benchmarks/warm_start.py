"""What a process pays to start with a filled cache, on hlow and on XLA with JAX's persistent cache.

python benchmarks/warm_start.py [ROUNDS]

Each figure is the best of ROUNDS fresh processes, which take turns. Python keeps its bytecode, as a user's does.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

PROGRAMS = 30


def measure():
    start = time.perf_counter()
    import jax
    import numpy as np

    imported = time.perf_counter()
    jax.devices()
    started, hits = time.perf_counter(), []
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, seconds, **_: name.endswith("/backend_compile_duration") and hits.append(seconds)
    )
    for size in range(1, PROGRAMS + 1):
        assert jax.jit(lambda x: x * 2 + 1)(np.ones(size, np.float32)).item(0) == 3
    return {
        "import jax": imported - start,
        "starting the platform": started - imported,
        "the first small hit": hits[0],
        "a later one, median": statistics.median(hits[1:]),
    }


def run(platform, folder):
    environment = os.environ | {"JAX_PLATFORMS": platform, "HLOW_CACHE": "on", "HLOW_CACHE_DIR": folder}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    if platform == "cpu":
        environment |= {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    return json.loads(subprocess.check_output([sys.executable, __file__, "--child"], env=environment))


def main(rounds=5):
    with tempfile.TemporaryDirectory() as folder:
        _, *seen = [[run(platform, folder) for platform in ("cpu", "hlow")] for _ in range(1 + int(rounds))]
    print(f"{'ms':24}{'XLA':>9}{'hlow':>9}")
    for name in seen[0][0]:
        print(f"{name:24}" + "".join(f"{min(pair[side][name] for pair in seen) * 1e3:9.1f}" for side in (0, 1)))


if __name__ == "__main__":
    if sys.argv[1:] == ["--child"]:
        print(json.dumps(measure()))
    else:
        main(*sys.argv[1:])
