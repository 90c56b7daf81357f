"""Decompositions: hard ops built from easy ones. The importer, the expanders and the interpreter share them."""
