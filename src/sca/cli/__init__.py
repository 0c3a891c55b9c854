"""The `sca` command."""
