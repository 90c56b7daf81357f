from hlow.runtime.compiling import compiling as collector_paused

__all__ = ["collector_paused"]
