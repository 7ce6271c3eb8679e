"""Starts a training process on its devices. The launchers behind `gfcr launch` live here too."""

from gfcr_jax.cluster._hardware import Hardware, TpuSlice
from gfcr_jax.cluster._launch import Launch, pipeline_suffix
from gfcr_jax.cluster._startup import PLATFORMS, initialize
from gfcr_jax.cluster._statuses import INTERRUPTED, LOST_PEER, PREEMPTED, failure_status
from gfcr_jax.cluster._targets import add_targets, run_target

__all__ = ["initialize"]
