"""Matrix products in register tiles and cache blocks, for dots and convolutions alike."""

from hlow.backends.cpu.emitters.gemm.driver import strategy

__all__ = ["strategy"]
