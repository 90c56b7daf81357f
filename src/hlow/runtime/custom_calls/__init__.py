"""Custom calls: the registry of targets, and XLA's C conventions for calling one."""
