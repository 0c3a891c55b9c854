"""The colour task and its ideal predictor, in NumPy."""
