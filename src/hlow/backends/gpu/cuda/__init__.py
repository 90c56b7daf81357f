"""The `cuda` device: NVIDIA's driver and libraries, through NVIDIA's own bindings. Start at `driver.py`."""
