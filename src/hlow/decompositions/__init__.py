"""Hard ops built from easy ones."""
