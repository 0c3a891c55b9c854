"""The colour task: its data, the nGPT and its backends, the batched trainer, and its measurements and analyses."""
