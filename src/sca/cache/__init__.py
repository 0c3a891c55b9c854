"""Keys, the store and the training plan."""
