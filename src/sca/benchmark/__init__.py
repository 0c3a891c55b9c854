"""The removal benchmark: the methods that anchoring is compared with, and how they are tuned, scored and ranked.

It imports no task. A task joins it through the protocols in `step` and `adapter`.
"""
