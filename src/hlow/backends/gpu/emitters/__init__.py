"""An emitter for each kind of fusion. `select.strategy_for` picks among them."""
