"""Reads from the environment which job this process belongs to, and its place there."""

import os
import re
from typing import NamedTuple

from gfcr_jax.errors import require

LOOPBACK = "127.0.0.1"
_TPU_DISCOVERY = ("gcetpu", "gketpu")


class Membership(NamedTuple):
    """Arguments of `jax.distributed.initialize`, under its names."""

    coordinator_address: str | None = None
    num_processes: int | None = None
    process_id: int | None = None
    local_device_ids: list[int] | None = None
    # Left to itself, JAX tries every kind of cluster, and some of those query a metadata server.
    cluster_detection_method: str = "deactivate"


def read_membership(platform: str) -> Membership | None:
    """None means that this process trains alone."""
    if any(os.environ.get(f"GFCR_{name}") for name in ("PROCESSES", "PROCESS_ID", "COORDINATOR")):
        return _from_gfcr_variables()
    if discovery := os.environ.get("GFCR_DISCOVERY"):
        require(
            discovery in _TPU_DISCOVERY,
            f"GFCR_DISCOVERY is {discovery!r}, but must be {' or '.join(_TPU_DISCOVERY)}.",
        )
        return Membership(cluster_detection_method=discovery)
    # A batch script has SLURM_NTASKS too, but only `srun` starts that many processes.
    return _slurm_step(platform) if "SLURM_STEP_NODELIST" in os.environ else None


def whole_number(*names: str) -> int:
    """The value of the first of these variables that is set."""
    name = next((name for name in names if os.environ.get(name)), names[0])
    text = os.environ.get(name, "")
    require(text.isdecimal(), f"Set the variable {name} to a whole number. It is {text or 'not set'}.")
    return int(text)


def _from_gfcr_variables() -> Membership | None:
    count = whole_number("GFCR_PROCESSES")
    if count == 1:
        return None
    index = whole_number("GFCR_PROCESS_ID")
    require(index < count, f"GFCR_PROCESS_ID is {index}, but must be below GFCR_PROCESSES ({count}).")
    address = os.environ.get("GFCR_COORDINATOR", "")
    require(
        re.fullmatch(r"\S+:\d+", address),
        f"Set the variable GFCR_COORDINATOR to HOST:PORT of process 0. It is {address or 'not set'}.",
    )
    return Membership(re.sub("^localhost:", f"{LOOPBACK}:", address), count, index)


def _slurm_step(platform: str) -> Membership | None:
    count = whole_number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    if count == 1:
        return None
    per_node = _tasks_per_node(count)
    first_host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ["SLURM_STEP_NODELIST"]).split(",")[0]
    # Jobs and steps that share a node need ports of their own. These lie above Linux's ephemeral range.
    step = whole_number("SLURM_JOB_ID") + 257 * int(os.environ.get("SLURM_STEP_ID") or 0)
    port = os.environ.get("JAX_COORDINATOR_PORT") or 61000 + step % 4500
    tasks_here = per_node[int(os.environ.get("SLURM_NODEID") or 0)]
    return Membership(
        coordinator_address=f"{LOOPBACK if len(per_node) == 1 else first_host}:{port}",
        num_processes=count,
        process_id=whole_number("SLURM_PROCID"),
        local_device_ids=None if platform == "cpu" else _share_of_gpus(tasks_here),
    )


def _tasks_per_node(count: int) -> list[int]:
    # Slurm writes "2(x3),1" for three nodes with two tasks each and a fourth with one.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    if runs:
        return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    nodes = whole_number("SLURM_STEP_NUM_NODES", "SLURM_NNODES")
    return [count // nodes] * nodes


def _share_of_gpus(tasks: int) -> list[int] | None:
    """This task's equal share of the node's GPUs. JAX would give each task one, and leave the rest idle."""
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None  # JAX reads the user's choice itself
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    gpus = len(visible.split(",")) if visible else int(os.environ.get("SLURM_GPUS_ON_NODE") or 0)
    if not gpus or visible in ("NoDevFiles", "-1"):
        return None
    require(
        gpus % tasks == 0,
        f"This node runs {tasks} Slurm tasks, and this one sees {gpus} GPU(s), which they cannot share "
        "evenly. Every task must see all the node's GPUs: ask with --gpus-per-node, not --gpus-per-task "
        "or --gpu-bind, and make --ntasks-per-node divide that number.",
    )
    share = gpus // tasks
    first = whole_number("SLURM_LOCALID") * share
    return list(range(first, first + share))
