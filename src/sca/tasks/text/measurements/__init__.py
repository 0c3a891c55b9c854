"""The measurements of the text task."""
