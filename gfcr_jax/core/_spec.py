"""The static sizes of a run, and what transforms may ask of them."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from gfcr_jax.errors import require

# Candidates per group launched. A selector that only adds priorities needs more than it can admit.
_DEFAULT_WINDOW = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Needs:
    """What a transform asks for. A chain takes the most demanding of each, and adds up `spare_members`."""

    rows: int = 0
    """Groups that the pool holds at once."""
    launch: int = 0
    """Groups decoded at once: each round admits prompts until this many are running."""
    members: int = 0
    """Sampled rollouts that a group can grow to."""
    spare_members: int = 0
    """Further places in each group, for `Pool.append`."""
    candidates: int = 0
    """Prompts that selectors choose among in a round."""
    carry_over: bool = False
    """Whether groups left over at a step's end stay in the pool. Otherwise they are dropped and counted."""
    keep_kv: bool = False
    """Whether paused rollouts keep their KV during the update."""
    reuse_kv: bool = False
    """Whether ended rollouts keep their KV, and forks share their parent's. Otherwise a fork or a later turn
    is prefilled."""
    own_prompts: bool = False
    """Whether groups may get prompts of their own. Caches then hold `sampling.max_prompt_tokens`."""
    tasks: int = 0
    """Places at the end of the prompt table, for `add_tasks`. It needs `own_prompts`."""
    probes: int = 0
    """Extra rows for `start_probes`. A probe is decoded and scored as in evaluation, and never trained on.
    The other transforms see its row as empty."""
    pause_every: int = 0
    """If set, `decode` returns after this many forward passes, and the generate phase runs again and again
    until it changes no rollout's length or status. Its transforms can thus act on rollouts mid-way."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require(
                isinstance(value, numbers.Integral) and int(value) >= 0,
                f"A transform asks for {name}={value!r}, but sizes are whole numbers. Divide with //, not /.",
            )

    def __or__(self, other: "Needs") -> "Needs":
        largest = {name: max(value, getattr(other, name)) for name, value in vars(self).items()}
        return dataclasses.replace(
            Needs(**largest),
            spare_members=self.spare_members + other.spare_members,
            pause_every=min(self.pause_every, other.pause_every) or largest["pause_every"],
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """Every size that is fixed when the step compiles. `needs` holds the chain's combined requests."""

    steps: int
    num_prompts: int
    """N, the data's prompts and then the places for tasks."""
    batch_groups: int
    group_size: int
    max_prompt_tokens: int
    max_new_tokens: int
    needs: Needs = Needs()

    def meeting(self, needs: Callable[["Spec"], Needs]) -> "Spec":
        """These sizes with a chain's needs filled in. It asks twice, since room for tasks raises N."""
        tasks = needs(self).tasks
        grown = dataclasses.replace(self, num_prompts=self.data_prompts + tasks, needs=Needs(tasks=tasks))
        return dataclasses.replace(grown, needs=needs(grown))

    @property
    def data_prompts(self) -> int:
        """The prompts that come from the data."""
        return self.num_prompts - self.needs.tasks

    @property
    def launch(self) -> int:
        """Groups decoded at once."""
        return self.needs.launch or self.batch_groups

    @property
    def rows(self) -> int:
        """R, the pool's group rows. The probes' come last."""
        return max(self.needs.rows, self.launch, self.batch_groups) + self.needs.probes

    @property
    def is_probe(self) -> Any:
        """[R] The rows that `Needs.probes` asked for, as a NumPy mask."""
        return np.arange(self.rows) >= self.rows - self.needs.probes

    @property
    def members(self) -> int:
        """G, the places in a row: sampled rollouts, then spare ones."""
        return max(self.needs.members, self.group_size) + self.needs.spare_members

    @property
    def candidates(self) -> int:
        """C, the length of the list that selectors work on."""
        return min(max(self.needs.candidates, _DEFAULT_WINDOW * self.launch), self.num_prompts)
