"""The tables, figures and sections of the text task."""
