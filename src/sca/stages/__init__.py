"""Paths and settings in, files out. A stage's key covers all that it imports, so none imports the workflow."""
