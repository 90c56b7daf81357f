"""An emitter for each kind of fusion, and the plan as one function. `select` picks. In XLA: cpu::IrEmitter."""
