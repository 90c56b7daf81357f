"""An emitter for each kind of fusion, and one for the whole plan. `select` picks. In XLA: cpu::IrEmitter."""
