"""A run's folder: its checkpoints, its logs and its identity, and the models that it holds."""

from gfcr_jax.checkpoint._arrays import HostCopy
from gfcr_jax.checkpoint._checkpoints import Checkpoints, keep_for
from gfcr_jax.checkpoint._describe import describe
from gfcr_jax.checkpoint._export import export
from gfcr_jax.checkpoint._kv import KvCopy, compile_saving
from gfcr_jax.checkpoint._model_traits import traits_of
from gfcr_jax.checkpoint._profile import RunningProfile, profile_text, read_profile
from gfcr_jax.checkpoint._restore import items_of, restore, restore_stores
from gfcr_jax.checkpoint._run_folder import Identity, RunFolder
from gfcr_jax.checkpoint._step_log import StepLog
from gfcr_jax.checkpoint._trained import (
    TrainedModel,
    checkpoint_path,
    is_run,
    load_trained,
    open_model,
    open_run,
    run_of,
)
