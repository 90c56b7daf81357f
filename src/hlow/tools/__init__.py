"""Tools that observe a compile or a run: explain, profile, check and export."""
