"""Shape rules: each takes its operands' shapes and the attributes, and gives the result or a ShapeError."""
