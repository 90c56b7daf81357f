"""A back end for each kind of device: its pipeline, its emitters and its runtime. In XLA: xla/backends."""
