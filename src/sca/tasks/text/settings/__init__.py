"""The settings of the text task. They import no large library."""
