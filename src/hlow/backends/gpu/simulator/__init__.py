"""`cuda-sim`: the GPU's kernels, compiled for the host and run one thread at a time, with every access checked."""
