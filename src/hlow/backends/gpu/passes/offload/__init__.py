"""Offloading dots and convolutions to cuBLASLt and cuDNN. Start at `rewriter.py`."""
