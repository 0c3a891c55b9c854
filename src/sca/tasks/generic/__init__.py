"""Training, measuring and reporting any PyTorch network with `sca.Anchor`, for the text task and for plugins."""
