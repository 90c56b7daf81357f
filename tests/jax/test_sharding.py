import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("jax")


def test_sharded_programs():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("sharded_programs.py")]
    done = subprocess.run(command, env={**os.environ, "JAX_PLATFORMS": "hlow"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
