"""Fused sublayers, which compute what `sca.tasks.colour.model.reference` defines."""
