"""`cuda-sim`: the GPU's kernels, compiled for the host and run one thread at a time, with every access checked."""

from hlow.backends.gpu.simulator.driver import Simulator

__all__ = ["Simulator"]
