"""Each `Transform.rank`: the order in which transforms may continue a rollout that has ended."""

PLAN, INTERACT, REFLECT, FORK = range(4)

TURN_PAUSE = 64
"""A turn that has ended waits at most this many forward passes for its reply, while others decode."""
