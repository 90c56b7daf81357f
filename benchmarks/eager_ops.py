"""What an eager op takes to compile for a new shape, with every cache on disk off.

python benchmarks/eager_ops.py [SHAPES]

Each figure is JAX's `backend_compile_duration`: the median over SHAPES new shapes, after a first, which compiles the
op's generic kernels. Each column has a process of its own.
"""

import json
import os
import statistics
import subprocess
import sys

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
        figures[name] = statistics.median(times[1:]) * 1e3
    return figures


def main(shapes="15"):
    command = [sys.executable, __file__, "--child", shapes]
    environments = [os.environ | {"HLOW_CACHE": "off"} | each for each in COLUMNS.values()]
    columns = [json.loads(subprocess.check_output(command, env=each)) for each in environments]
    heading = "".join(f"{name:>12}" for name in COLUMNS)
    print(f"{'ms':16}{heading}{'XLA / hlow':>12}")
    for name in columns[0]:
        times = [column[name] for column in columns]
        print(f"{name:16}" + "".join(f"{x:12.1f}" for x in (*times, times[0] / times[-1])))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(measure(int(sys.argv[2]))))
    else:
        main(*sys.argv[1:])
