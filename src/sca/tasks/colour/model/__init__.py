"""The nGPT, its sublayers and its checkpoints."""
