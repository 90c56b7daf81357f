"""The `cuda` device: NVIDIA's driver and libraries, through NVIDIA's own bindings."""

from hlow.backends.gpu.cuda.driver import Cuda, device_count

__all__ = ["Cuda", "device_count"]
