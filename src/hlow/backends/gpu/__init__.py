"""The GPU back end: kernel emitters, and an executor that runs a plan on CUDA or on a simulator."""
