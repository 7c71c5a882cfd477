"""The `calib` command."""
