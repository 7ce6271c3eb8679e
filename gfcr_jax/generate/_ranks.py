"""Each `Transform.rank`: the order in which transforms may continue a rollout that has ended."""

PLAN, INTERACT, REFLECT, FORK = range(4)

TURN_PAUSE = 64
"""A turn that has ended is noticed within this many forward passes, while others decode."""
