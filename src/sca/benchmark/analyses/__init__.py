"""The analyses of the benchmark."""
