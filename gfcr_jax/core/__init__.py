"""The protocol: the pool, the transforms that edit it, and `chain`."""

from gfcr_jax.core._call import recorded
from gfcr_jax.core._context import Context
from gfcr_jax.core._history import History
from gfcr_jax.core._host import Host
from gfcr_jax.core._metrics import Mean, Metrics
from gfcr_jax.core._pool import Candidates, Pool
from gfcr_jax.core._prompts import PromptTable
from gfcr_jax.core._rollout import Group, Rollout
from gfcr_jax.core._spec import Needs, Spec
from gfcr_jax.core._statistics import group_mean, group_std, is_flat, standardise, top_members
from gfcr_jax.core._status import GroupStatus, Origin, Status
from gfcr_jax.core._transform import Transform, chain
from gfcr_jax.core._tree import fork

__all__ = [
    "Candidates",
    "Context",
    "Group",
    "GroupStatus",
    "History",
    "Host",
    "Mean",
    "Metrics",
    "Needs",
    "Origin",
    "Pool",
    "PromptTable",
    "Rollout",
    "Spec",
    "Status",
    "Transform",
    "chain",
    "fork",
    "group_mean",
    "group_std",
    "is_flat",
    "recorded",
    "standardise",
    "top_members",
]
