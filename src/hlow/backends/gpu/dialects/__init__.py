"""GPU intrinsics: what a kernel may ask of a GPU (`thread.py`), and how NVPTX and AMDGPU spell it."""
