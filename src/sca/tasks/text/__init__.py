"""The text task: a causal language model of groups of texts, trained with `sca.Anchor`."""
