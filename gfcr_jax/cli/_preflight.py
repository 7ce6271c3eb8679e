"""Finds a config's mistakes before a launcher asks for machines. Unlike the launchers, it imports JAX."""

import importlib.util
from pathlib import Path

from ml_collections import ConfigDict

from gfcr_jax.cli._inputs import find_data, find_model
from gfcr_jax.cluster import Launch
from gfcr_jax.configuration import check_config
from gfcr_jax.errors import require
from gfcr_jax.models import MESH_AXES, check_mesh
from gfcr_jax.training._check import StandInPrompts
from gfcr_jax.training._job import Job
from gfcr_jax.training._learning_rate import check_schedule
from gfcr_jax.training._method import build_optimizer, resolve_recipe
from gfcr_jax.training._target import Target


def preflight(config: ConfigDict, job: Launch) -> list[Path]:
    """Raises `UserError` for what would stop the workers, and returns the local paths that they need."""
    check_config(config)
    job.hardware.check(config)
    if job.target in ("local", "slurm") and (job.workdir or "").startswith("gs://"):  # they run this Python
        require(importlib.util.find_spec("gcsfs"), "A gs:// workdir needs gcsfs: pip install gcsfs")
    data_paths = find_data(config, job)
    model_paths, model = find_model(config, job)
    devices = job.hardware.devices or config.devices
    target = Target.planned(job.hardware.platform, devices) if devices else None
    if target and model:
        # The shortest prompts, so that nothing is refused that the real ones might pass.
        prompts = StandInPrompts(config.check.prompts, 1)
        Job(config, target, model).trainer(prompts).close()  # type: ignore[arg-type]
    else:
        build_optimizer(config.optimizer)
        if target:
            sizes = {axis: config.mesh[axis] for axis in MESH_AXES}
            check_mesh(target.learner_devices(config), sizes, config.mesh.rules or {})
    check_schedule(config, resolve_recipe(config).minibatches)
    return [*model_paths, *data_paths]
