"""The settings of the colour task. They import no large library."""
