"""The devices that a run is built for, and the defaults that suit them."""

import dataclasses
import importlib.util
import os
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import topologies
from ml_collections import ConfigDict

from gfcr_jax.cluster import TpuSlice
from gfcr_jax.errors import UserError, require
from gfcr_jax.models import MESH_AXES, ONE_DEVICE, DecoderConfig, Layout, make_layout


@dataclasses.dataclass(frozen=True)
class Defaults:
    dtype: str
    kv_block: int
    microbatch_tokens: int
    logits_at_once: int


_CPU = Defaults(dtype="float32", kv_block=32, microbatch_tokens=512, logits_at_once=2**23)
_ACCELERATOR = Defaults(
    dtype="bfloat16", kv_block=256, microbatch_tokens=2048, logits_at_once=2**27
)  # untimed
_TPU_GIB = {"v4": 30.75, "v5e": 15.75, "v5p": 95.74, "v6e": 31.25}  # what a program may use of each chip


@dataclasses.dataclass(frozen=True)
class _PlannedDevice:
    """As much of a device as it takes to lay out a mesh."""

    id: int
    platform: str = "planned"
    device_kind: str = "planned"


@dataclasses.dataclass(frozen=True)
class Target:
    platform: str
    """One of "cpu", "tpu", "cuda" and "rocm"."""
    devices: Sequence[Any]
    memory: int | None = None
    """Bytes on each device, where that is known."""
    processes: int = 1

    @classmethod
    def local(cls) -> "Target":
        """The devices of this job's processes."""
        devices, platform = jax.devices(), jax.default_backend()
        if platform == "gpu":
            platform = "rocm" if "rocm" in devices[0].client.platform_version.lower() else "cuda"
        memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        return cls(platform, devices, memory, jax.process_count())

    @classmethod
    def planned(cls, platform: str, count: int) -> "Target":
        """Devices that a config can be checked against, but not compiled for."""
        return cls(platform, [_PlannedDevice(index) for index in range(count)])

    @classmethod
    def tpu_slice(cls, name: str) -> "Target":
        """A slice such as "v5e:4x4" that can be compiled for but not run on. Call it before using JAX."""
        parsed = re.fullmatch(rf"({'|'.join(_TPU_GIB)}):\d+(x\d+){{1,2}}", name)
        if not parsed:
            raise UserError(
                f"{name!r} is no TPU slice. Write one of {', '.join(_TPU_GIB)} and a shape: v5e:4x4."
            )
        hosts = TpuSlice.parse(name).hosts
        require(
            importlib.util.find_spec("libtpu"),
            f'This needs the TPU compiler, though no TPU: pip install "jax[tpu]=={jax.__version__}"',
        )
        # Without these, libtpu asks a cloud metadata server what machine it is on.
        os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0")
        os.environ.update(TPU_ACCELERATOR_TYPE="v5litepod-4", JAX_PLATFORMS="cpu")
        jax.config.update("jax_platforms", "cpu")
        try:
            devices = topologies.get_topology_desc(name, "tpu").devices
        except (RuntimeError, ValueError) as error:
            raise UserError(f"There is no TPU slice {name} ({error}). Choose another shape.") from None
        return cls("tpu", devices, int(_TPU_GIB[parsed[1]] * 2**30), hosts)

    @property
    def before_ampere(self) -> bool:
        """Such NVIDIA GPUs, the T4 and V100 among them, only emulate bfloat16 and lack cuDNN's attention."""
        # A device of another process may not tell.
        capabilities = (getattr(device, "compute_capability", None) for device in self.devices)
        return self.platform == "cuda" and any(float(each) < 8 for each in capabilities if each)

    @property
    def defaults(self) -> Defaults:
        if self.before_ampere:
            return dataclasses.replace(_ACCELERATOR, dtype="float32")
        return _CPU if self.platform == "cpu" else _ACCELERATOR

    def learner_devices(self, config: ConfigDict) -> int:
        """How many devices `driver.devices` leaves for the step."""
        count = len(self.devices) - config.driver.devices
        require(
            count > 0,
            f"driver.devices is {config.driver.devices}, which leaves none of the {len(self.devices)} "
            "device(s) for the learner. Lower it; at 0 they share.",
        )
        return count

    def divide(self, config: ConfigDict, model: DecoderConfig) -> tuple[Layout, list[Any]]:
        """The step's layout, and the last `driver.devices` devices, left to JetStream's Driver."""
        count = self.learner_devices(config)
        own = list(self.devices[:count])
        layout = make_layout(
            own, model, {axis: config.mesh[axis] for axis in MESH_AXES}, config.mesh.rules or {}
        )
        # A launcher forks, so its planned devices must not start a backend.
        is_default = not isinstance(own[0], _PlannedDevice) and own == jax.devices()[:1]
        return ONE_DEVICE if is_default else layout, list(self.devices[count:])
