"""The measurements of the colour task, which score a checkpoint on a holdout and write per-context tables."""
