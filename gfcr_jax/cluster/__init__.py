"""Starts a training process on its devices. The launchers behind `gfcr launch` live here too."""

from gfcr_jax.cluster._hardware import Hardware
from gfcr_jax.cluster._launch import SAVE_SECONDS, Launch, job_name, pipeline_suffix, positive, variables
from gfcr_jax.cluster._shell import PACKAGE
from gfcr_jax.cluster._startup import PLATFORMS, initialize
from gfcr_jax.cluster._statuses import INTERRUPTED, LOST_PEER, PREEMPTED, failure_status
from gfcr_jax.cluster._targets import TARGETS
from gfcr_jax.cluster._tpu_slice import TpuSlice

__all__ = [
    "INTERRUPTED",
    "LOST_PEER",
    "PACKAGE",
    "PLATFORMS",
    "PREEMPTED",
    "SAVE_SECONDS",
    "TARGETS",
    "Hardware",
    "Launch",
    "TpuSlice",
    "failure_status",
    "initialize",
    "job_name",
    "pipeline_suffix",
    "positive",
    "variables",
]
