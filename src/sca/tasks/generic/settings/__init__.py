"""The settings that these tasks share. They import no large library."""
