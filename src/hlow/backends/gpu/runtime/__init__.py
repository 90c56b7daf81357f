"""What runs a GPU's plan, on any driver. In XLA: xla/backends/gpu/runtime, and StreamExecutor."""
