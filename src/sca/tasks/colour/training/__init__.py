"""One training loop, over a stack of runs."""
