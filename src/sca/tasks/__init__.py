"""One subpackage for each task."""
