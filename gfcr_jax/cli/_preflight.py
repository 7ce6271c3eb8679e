"""Finds a config's mistakes before a launcher asks for machines. Unlike the launchers, it imports JAX."""

import importlib.util
from pathlib import Path

from ml_collections import ConfigDict

from gfcr_jax.cli._inputs import find_data, find_model
from gfcr_jax.cluster import Launch
from gfcr_jax.errors import require
from gfcr_jax.training import check_config, check_plan


def preflight(config: ConfigDict, job: Launch) -> list[Path]:
    """Raises `UserError` for what would stop the workers, and returns the local paths that they need."""
    check_config(config)
    job.hardware.check(config)
    if job.target in ("local", "slurm") and (job.workdir or "").startswith("gs://"):  # they run this Python
        require(importlib.util.find_spec("gcsfs"), "A gs:// workdir needs gcsfs: pip install gcsfs")
    data_paths = find_data(config, job)
    model_paths, model = find_model(config, job)
    check_plan(config, job.hardware, model)
    return [*model_paths, *data_paths]
