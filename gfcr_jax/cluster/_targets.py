"""The launchers by name. Each module has `add_arguments`, `hardware` and `launch`."""

from gfcr_jax.cluster import _gke, _local, _slurm, _tpu_vm

TARGETS = {"local": _local, "tpu-vm": _tpu_vm, "gke": _gke, "slurm": _slurm}
