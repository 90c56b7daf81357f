"""The watchers behind `hlow explain`, `profile` and `check` on a script."""
