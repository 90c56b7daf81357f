"""The process and the machine: forks, cancellation, resources and files. In XLA: tsl/platform."""
