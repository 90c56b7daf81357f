"""What an eager op costs on a new shape, with every cache on disk off; and what its calls then cost.

python benchmarks/eager_ops.py [SHAPES]

A compile is JAX's `backend_compile_duration`: the median over SHAPES new shapes, after one that compiles the op's
generic kernels. A call is the best of the first eight on the last shape. Each column has its own process.
"""

import json
import os
import statistics
import subprocess
import sys
import time

COLUMNS = {
    "XLA": {"JAX_PLATFORMS": "cpu"},
    "specialised": {"JAX_PLATFORMS": "hlow", "HLOW_GENERIC_KERNELS": "off"},
    "hlow": {"JAX_PLATFORMS": "hlow"},
}


def measure(shapes):
    import jax
    import jax.numpy as jnp
    import numpy as np

    key, compiles = jax.random.key(0), []
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, seconds, **_: name.endswith("/backend_compile_duration") and compiles.append(seconds)
    )
    ops = {
        "x + x": lambda x, row: x + x,
        "x * row": lambda x, row: x * row,
        "tanh(x)": lambda x, row: jnp.tanh(x),
        "x.astype(int32)": lambda x, row: x.astype(np.int32),
        "x.T": lambda x, row: x.T,
        "x.max(0)": lambda x, row: x.max(0),
        "x.sum(1)": lambda x, row: x.sum(1),
        "random.normal": lambda x, row: jax.random.normal(key, x.shape),
    }
    figures = {}
    for name, op in ops.items():
        times = []
        for i in range(shapes + 1):
            x, row = (jax.device_put(np.ones(dims, np.float32)) for dims in ((20 + i, 50), 50))
            compiles.clear()
            op(x, row)
            times.append(sum(compiles))
        calls = []
        for _ in range(7):
            start = time.perf_counter()
            op(x, row).block_until_ready()
            calls.append(time.perf_counter() - start)
        figures[name] = statistics.median(times[1:]) * 1e3, min(calls) * 1e6
    return figures


def main(shapes="15"):
    command = [sys.executable, __file__, "--child", shapes]
    environments = [os.environ | {"HLOW_CACHE": "off"} | each for each in COLUMNS.values()]
    columns = [json.loads(subprocess.check_output(command, env=each)) for each in environments]
    heading = "".join(f"{name:>12}" for name in COLUMNS)
    print(f"{'compile, ms':16}{heading}{'XLA / hlow':>12}{'call, us':>12}{heading}")
    for name in columns[0]:
        compiles, calls = zip(*(column[name] for column in columns))
        cells = [*compiles, compiles[0] / compiles[-1]]
        print(f"{name:16}" + "".join(f"{x:12.2f}" for x in cells) + " " * 12 + "".join(f"{x:12.1f}" for x in calls))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(measure(int(sys.argv[2]))))
    else:
        main(*sys.argv[1:])
