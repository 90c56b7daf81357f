"""hlow's own libm, for f32 and f64: range reduction and a minimax polynomial, within 3 ULP, on scalars and vectors."""
