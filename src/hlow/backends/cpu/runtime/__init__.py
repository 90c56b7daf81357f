"""What runs a CPU program: its entry point from Python, the thread pool and the allocator."""
