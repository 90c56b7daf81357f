"""What an edit costs to compile: a model's gradient, and then the same with one constant changed.

python benchmarks/edits.py [ROUNDS]

Each compile is in a fresh process, and the second finds the first's cache. Each figure is the best of ROUNDS.
"""

import os
import subprocess
import sys
import tempfile
import time

LAYERS = 12


def measure(smoothing):
    import jax
    import numpy as np

    import hlow

    def loss(weights, x):
        for weight in weights:
            x = jax.nn.standardize(jax.nn.gelu(x @ weight))
        return -((jax.nn.log_softmax(x) + smoothing).mean() ** 2)

    widths = [256 + 32 * i for i in range(LAYERS + 1)]  # so that no two layers share kernels
    weights = [np.zeros(widths[i : i + 2], np.float32) for i in range(LAYERS)]
    module = hlow.lower(jax.grad(loss), weights, np.zeros((128, widths[0]), np.float32))
    hlow.compile("y = negate(f32[3] parameter(0))", cache=False)  # imports the compiler, and starts the runtime
    start = time.perf_counter()
    hlow.compile(module)
    return time.perf_counter() - start


def run_both():
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"HLOW_CACHE": "on", "HLOW_CACHE_DIR": folder}
        commands = [[sys.executable, __file__, "--child", smoothing] for smoothing in ("0.1", "0.2")]
        return [float(subprocess.check_output(command, env=environment)) for command in commands]


def main(rounds=3):
    first, edited = map(min, zip(*[run_both() for _ in range(int(rounds))]))
    print(f"first {first * 1e3:.0f} ms, edited {edited * 1e3:.0f} ms")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(measure(float(sys.argv[2])))
    else:
        main(*sys.argv[1:])
