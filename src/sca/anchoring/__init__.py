"""Anchoring in any PyTorch model. This package imports no task and no part of the workflow."""
