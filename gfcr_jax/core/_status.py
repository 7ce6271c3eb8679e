"""The values in the pool's status and origin columns."""

from typing import Any, Final

import jax


# Plain ints, not enums: JAX types an IntEnum as int32, which would widen the int8 columns.
class GroupStatus:
    """The values of `Pool.group_status`."""

    EMPTY: Final = 0
    RUNNING: Final = 1  # some member has yet to end
    FINISHED: Final = 2  # its last member ended this round
    READY: Final = 3  # waits for an update; frozen
    DROPPED: Final = 4  # finished this round, then dropped; `observe` still sees it
    ABANDONED: Final = 5  # discarded while running or ready; `observe` does not see it


class Status:
    """The values of `Pool.status`."""

    EMPTY: Final = 0
    RUNNING: Final = 1  # waiting for a slot, decoding or paused
    STOPPED: Final = 2  # ended by itself
    TRUNCATED: Final = 3  # used up its budget
    # Its turn has ended, and awaits the host's reply. It holds no slot, and its group cannot finish. It is
    # STOPPED again at the step's end, so that a checkpoint never depends on a call that is under way.
    WAITING: Final = 4


class Origin:
    """The values of `Pool.origin`. Only sampled, replayed, steered and supervised tokens are trained."""

    SAMPLED: Final = 0
    FORCED: Final = 1  # written by a transform, as part of the model's turn
    ENVIRONMENT: Final = 2  # a turn of an environment or a tool
    REPLAYED: Final = 3
    STEERED: Final = 4  # chosen by a transform, whose chance of choosing it is the behaviour log-prob
    SHARED: Final = 5  # a fork's copy of what an ancestor sampled, which is trained there
    GUIDANCE: Final = 6  # a user's turn that a transform wrote
    SUPERVISED: Final = 7  # from the data; trained by cross-entropy, whatever the objective and the sampler


def is_written(origin: Any) -> Any:
    """Whether tokens of this origin count as the rollout's own, and are trained. For NumPy and JAX arrays."""
    sampled = (origin == Origin.SAMPLED) | (origin == Origin.REPLAYED) | (origin == Origin.STEERED)
    return sampled | (origin == Origin.SUPERVISED)


def is_written_or_shared(origin: jax.Array) -> jax.Array:
    """Like `is_written`, with the tokens that a fork has from its ancestors."""
    return is_written(origin) | (origin == Origin.SHARED)
