"""`hlow export`: ahead-of-time (AOT) compilation to files that need no Python. It starts in `aot`."""
