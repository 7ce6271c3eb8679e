"""Accelerators that are not here. Their compilers can build a step for them, which cannot then run."""

import importlib.metadata
import importlib.util
import json
import os
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

from gfcr_jax.cluster import TpuSlice
from gfcr_jax.errors import UserError, require
from gfcr_jax.step import Target

_KIB, _MIB = 2**10, 2**20
_TPU_GIB = {"v4": 30.75, "v5e": 15.75, "v5p": 95.74, "v6e": 31.25}  # what a program may use of each chip
_MOST_GPUS = 4096
_GPUS_A_HOST = 8


class Card(NamedTuple):
    """From NVIDIA's data sheets. A core is a streaming multiprocessor."""

    name: str
    capability: tuple[int, int]
    memory_mib: int
    gigabytes_a_second: int
    cores: int
    gigahertz: float
    l2_mib: int
    fpus_a_core: int
    threads_a_core: int
    shared_kib_a_core: int


CARDS = {
    "h200": Card("NVIDIA H200", (9, 0), 143_166, 4814, 132, 1.98, 50, 128, 2048, 228),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 81_008, 3352, 132, 1.98, 50, 128, 2048, 228),
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 81_051, 2039, 108, 1.41, 40, 64, 2048, 164),
    "a100-40gb": Card("NVIDIA A100-SXM4-40GB", (8, 0), 40_339, 1555, 108, 1.41, 40, 64, 2048, 164),
    "l4": Card("NVIDIA L4", (8, 9), 22_478, 300, 58, 2.04, 48, 128, 1536, 100),
    "t4": Card("Tesla T4", (7, 5), 14_931, 320, 40, 1.59, 4, 64, 1024, 64),
}


def tpu_target(name: str) -> Target:
    """A slice such as "v5e:4x4". Call it before using JAX."""
    parsed = re.fullmatch(rf"({'|'.join(_TPU_GIB)}):\d+(x\d+){{1,2}}", name)
    if not parsed:
        raise UserError(f"{name!r} is no TPU slice. Write one of {', '.join(_TPU_GIB)} and a shape: v5e:4x4.")
    hosts = TpuSlice.parse(name).hosts
    require(
        importlib.util.find_spec("libtpu"),
        f'This needs the TPU compiler, though no TPU: pip install "jax[tpu]=={jax.__version__}"',
    )
    # Without these, libtpu asks a cloud metadata server what machine it is on.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0")
    os.environ.update(TPU_ACCELERATOR_TYPE="v5litepod-4")
    _use_only_the_cpu()
    try:
        devices = topologies.get_topology_desc(name, "tpu").devices
    except (RuntimeError, ValueError) as error:
        raise UserError(f"There is no TPU slice {name} ({error}). Choose another shape.") from None
    return Target("tpu", devices, int(_TPU_GIB[parsed[1]] * 2**30), hosts)


def gpu_target(name: str) -> Target:
    """Cards such as "h100:8". Call it before using JAX."""
    kind, _, number = name.lower().partition(":")
    count = int(number) if re.fullmatch("[0-9]{1,4}", number) else int(":" not in name)
    require(
        kind in CARDS and 1 <= count <= _MOST_GPUS and (count <= _GPUS_A_HOST or count % _GPUS_A_HOST == 0),
        f"--gpu is {name!r}. Write one of {', '.join(CARDS)} and a count, as in h100:8. Above {_GPUS_A_HOST} "
        f"it must be a multiple of {_GPUS_A_HOST}, up to {_MOST_GPUS}.",
    )
    require(
        any(each.name.startswith("xla_cuda") for each in importlib.metadata.entry_points(group="jax_plugins"))
        and jax.__version_info__ >= (0, 11),
        "This needs XLA's GPU compiler, though no GPU. With Python 3.12 or later on Linux: "
        'pip install --upgrade "jax[cuda13]>=0.11,!=0.12.2"',
    )
    _use_only_the_cpu()
    if jax.__version_info__ < (0, 12):  # it would ask a real card how much scratch memory a sort needs
        os.environ["XLA_FLAGS"] = f"--xla_gpu_enable_cub_radix_sort=false {os.environ.get('XLA_FLAGS', '')}"
    card, hosts = CARDS[kind], -(-count // _GPUS_A_HOST)
    shape = f"1x{hosts}x{count // hosts}"
    devices = topologies.get_topology_desc(
        platform="cuda", target_config=_describe(card), topology=shape
    ).devices
    share = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get(
        "XLA_PYTHON_CLIENT_MEM_FRACTION", "0.75"
    )
    return Target("cuda", devices, int(float(share) * card.memory_mib * _MIB), hosts, calls_python=False)


def _describe(card: Card) -> str:
    """The card as XLA's `GpuTargetConfigProto`."""
    major, minor = card.capability
    figures = {
        "name": card.name,
        "core_count": card.cores,
        "fpus_per_core": card.fpus_a_core,
        "clock_rate_ghz": card.gigahertz,
        "device_memory_size": card.memory_mib * _MIB,
        "memory_bandwidth": card.gigabytes_a_second * 10**9,
        "l2_cache_size": card.l2_mib * _MIB,
        "shared_memory_per_core": card.shared_kib_a_core * _KIB,
        "shared_memory_per_block": 48 * _KIB,
        "shared_memory_per_block_optin": (card.shared_kib_a_core - (major >= 8)) * _KIB,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": card.threads_a_core,
        **{f"thread_dim_limit_{axis}": limit for axis, limit in zip("xyz", (1024, 1024, 64), strict=True)},
        **{f"block_dim_limit_{axis}": 2**bits - 1 for axis, bits in zip("xyz", (31, 16, 16), strict=True)},
        **dict.fromkeys(("driver_version", "runtime_version", "compile_time_toolkit_version"), "13.0.0"),
        "dnn_version": "9.10.0",
        "cub_version": "3.1.2",
    }
    features = "feature_extension: ACCELERATED_FEATURES" * (major >= 9)
    return f"""
        platform_name: "CUDA"
        device_description_str: "{card.name}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            {" ".join(f"{name}: {json.dumps(value)}" for name, value in figures.items())}
            cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
        }}
    """


def _use_only_the_cpu() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
