"""Custom calls: the registry of targets, and XLA's typed and untyped conventions for calling one in C."""
