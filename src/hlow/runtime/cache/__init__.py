"""The compilation cache: what goes into the entries of `system.store`, and their keys."""
