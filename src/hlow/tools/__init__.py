"""Tools that observe a compile: explain, profile and export."""
