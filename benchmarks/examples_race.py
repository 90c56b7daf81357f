"""Run each example as a user would, on XLA and on hlow: examples_race.py [--match REGEX] [--rounds N].

A time is that of the whole process, with imports and compiling, at its best. Above 1, a ratio has hlow ahead.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from targets import exit_status, hold

FOLDER = Path(__file__).parents[1] / "examples"
EXAMPLES = "gpt2", "flax_training", "diffrax_solve", "numpyro_nuts"
PLATFORMS = "cpu", "hlow"


def run(example, platform):
    """Its seconds, and the tokens a second that it reports, if any."""
    environment = {**os.environ, "JAX_PLATFORMS": platform, "HLOW_CACHE": "off"}
    start = time.perf_counter()
    done = subprocess.run([sys.executable, FOLDER / f"{example}.py"], env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(f"{example} failed on {platform}:\n{done.stderr}")
    rate = re.search(r"([\d.]+) tokens a second", done.stderr)
    return seconds, float(rate[1]) if rate else 0.0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    print(f"{'':34}{'XLA':>8}{'hlow':>8}{'ratio':>8}")
    for example in filter(re.compile(args.match).search, EXAMPLES):
        rounds = [[run(example, platform) for platform in PLATFORMS] for _ in range(args.rounds)]
        theirs, ours = (min(seconds for seconds, _ in side) for side in zip(*rounds))
        hold(ours < theirs, f"{example + ', seconds':28}{theirs:8.2f}{ours:8.2f}{theirs / ours:7.2f}x")
        theirs, ours = (max(rate for _, rate in side) for side in zip(*rounds))
        if theirs:
            figures = f"{theirs:8.1f}{ours:8.1f}{ours / theirs:7.2f}x"
            hold(ours >= 1.3 * theirs, f"{example + ', tokens a second':28}{figures}")


if __name__ == "__main__":
    main()
    sys.exit(exit_status())
