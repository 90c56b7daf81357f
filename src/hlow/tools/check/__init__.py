"""`hlow check`: differential testing of a device against the interpreter."""
