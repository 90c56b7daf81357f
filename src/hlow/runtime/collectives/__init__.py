"""One program on several devices: the threads or processes that run its replicas, and their communicators."""
