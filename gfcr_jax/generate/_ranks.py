"""The order in which transforms get to continue a rollout that has ended."""

PLAN, INTERACT, REFLECT, FORK = range(4)

TURN_PAUSE = 64
"""The most forward passes for which an ended turn waits for its reply, while others decode."""
