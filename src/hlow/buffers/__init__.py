"""From a fused program to a plan: a schedule, copy insertion, buffer assignment and thunks. Start at `planning`."""
