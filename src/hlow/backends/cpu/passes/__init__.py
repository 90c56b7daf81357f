"""The passes that only a CPU wants. In XLA: xla/backends/cpu/transforms."""
