"""The Python API, for notebooks. The package `sca` exports its names."""
