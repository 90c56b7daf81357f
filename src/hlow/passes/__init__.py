"""Target-independent passes, from IR to IR. Each back end's `pipeline.py` lists those that it runs, in order."""
