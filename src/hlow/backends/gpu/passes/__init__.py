"""The passes that only a GPU wants. In XLA: xla/backends/gpu/transforms."""
