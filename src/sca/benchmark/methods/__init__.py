"""The methods that anchoring is compared with.

Each is declared as a plugin would declare it, in a file of its own so that it is in no other method's key.
"""
