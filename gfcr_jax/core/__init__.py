"""The protocol: the pool, the transforms that edit it, and `chain`."""

from gfcr_jax.core._call import Call, recorded
from gfcr_jax.core._context import Context, FrozenModel
from gfcr_jax.core._guidance import Strength, chooser, help_in_prompt
from gfcr_jax.core._history import History
from gfcr_jax.core._host import Host
from gfcr_jax.core._phases import insert, select_phases
from gfcr_jax.core._pool import Candidates, Pool, map_rows, overwrite_rows, start_members, where_rows
from gfcr_jax.core._prompts import OwnPrompts, PromptTable, Tasks
from gfcr_jax.core._rollout import ENVIRONMENT_REWARD, Group, Rollout
from gfcr_jax.core._spec import Needs, Spec
from gfcr_jax.core._statistics import (
    Mean,
    Metrics,
    group_mean,
    group_std,
    is_flat,
    lead_of_best,
    pushed,
    standardise,
    top_members,
)
from gfcr_jax.core._status import GroupStatus, Origin, Status, is_written, is_written_or_shared
from gfcr_jax.core._tasks import add_tasks, set_prompts, start_probes
from gfcr_jax.core._transform import Drafter, Transform, Verifier, chain
from gfcr_jax.core._tree import fork

__all__ = [
    "ENVIRONMENT_REWARD",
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
    "OwnPrompts",
    "Pool",
    "PromptTable",
    "Rollout",
    "Spec",
    "Status",
    "Strength",
    "Transform",
    "Verifier",
    "add_tasks",
    "chain",
    "chooser",
    "fork",
    "group_mean",
    "group_std",
    "help_in_prompt",
    "insert",
    "is_flat",
    "is_written",
    "is_written_or_shared",
    "lead_of_best",
    "pushed",
    "recorded",
    "set_prompts",
    "standardise",
    "start_probes",
    "top_members",
    "where_rows",
]
