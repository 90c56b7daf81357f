"""The CPU back end. Start at `pipeline`. In XLA: xla/backends/cpu."""
