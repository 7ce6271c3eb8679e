"""Policy-gradient losses, as short pure functions of one struct."""

from gfcr_jax.objectives._losses import cispo, dapo, dr_grpo, grpo, gspo
from gfcr_jax.objectives._objective import Batch, Correction, Objective, has_kl
from gfcr_jax.objectives._off_policy import adaptthink, exgrpo, remix, repo, tapered

__all__ = [
    "Batch",
    "Objective",
    "adaptthink",
    "cispo",
    "dapo",
    "dr_grpo",
    "exgrpo",
    "grpo",
    "gspo",
    "remix",
    "repo",
    "tapered",
]
