"""Shape inference: from operands' shapes and attributes, to the result or a ShapeError. In XLA: ShapeInference."""
