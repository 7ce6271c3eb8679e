"""The devices that a step is built for, and the defaults that suit them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from gfcr_jax.engine import Tuning
from gfcr_jax.errors import require


@dataclasses.dataclass(frozen=True)
class Defaults:
    dtype: str
    decoding: Tuning
    microbatch_tokens: int
    """The most that a microbatch gains from, where memory allows."""
    logits_at_once: int


_CPU = Defaults(
    dtype="float32",
    decoding=Tuning(page_size=16, burst=4, chunk_tokens=64, chunks=8, free_tokens=8),
    microbatch_tokens=2048,
    logits_at_once=2**23,
)
# These have not been timed.
_ACCELERATOR = Defaults(
    dtype="bfloat16",
    decoding=Tuning(page_size=64, burst=32, chunk_tokens=1024, chunks=8, free_tokens=64),
    microbatch_tokens=16_384,
    logits_at_once=2**29,
)
_KERNEL_PLATFORMS = {"ragged": "tpu", "splash": "tpu", "triton": "cuda", "cudnn": "cuda"}
# Of what the weights leave free. Evaluation may hold as much again, and activations need the rest.
_KV_SHARE = 0.4
_LEAST_KV_SHARE = 0.1
_KV_BYTES_IF_UNKNOWN = 4 * 2**30  # as on a CPU, whose memory may differ between the hosts of one run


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
    calls_python: bool = True
    """JAX cannot compile a callback for a GPU that is not here, so such a step goes without."""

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

    @property
    def is_default_device(self) -> bool:
        """Whether it is just the device that JAX uses anyway, which needs no mesh."""
        # A launcher forks, so its planned devices must not start a backend.
        return not isinstance(self.devices[0], _PlannedDevice) and list(self.devices) == jax.devices()[:1]

    @property
    def before_ampere(self) -> bool:
        """Such NVIDIA GPUs, the T4 and V100 among them, only emulate bfloat16 and run no fused attention."""
        # A device of another process may not tell.
        capabilities = (getattr(device, "compute_capability", None) for device in self.devices)
        return self.platform == "cuda" and any(float(each) < 8 for each in capabilities if each)

    @property
    def kernels(self) -> str:
        """The platform as attention's kernels are chosen for it."""
        return "older_cuda" if self.before_ampere else self.platform

    def require_kernel(self, key: str, kernel: str) -> None:
        """Raises `UserError` if the attention kernel that `key` names is for other hardware."""
        needed = _KERNEL_PLATFORMS.get(kernel)
        found = "a GPU from before Ampere" if self.before_ampere else self.platform
        require(needed in (None, self.kernels), f"{key}={kernel!r} needs {needed}, not {found}. Use 'auto'.")

    def kv_bytes(self, resident: int) -> int:
        """The default room for KV on a device that holds `resident` bytes of weights and the like.

        It never depends on what is free at the moment, so that a resumed run gets the same pool.
        """
        if self.memory is None:
            return _KV_BYTES_IF_UNKNOWN
        return int(max(_KV_SHARE * (self.memory - resident), _LEAST_KV_SHARE * self.memory))

    @property
    def defaults(self) -> Defaults:
        if self.before_ampere:
            return dataclasses.replace(_ACCELERATOR, dtype="float32")
        return _CPU if self.platform == "cpu" else _ACCELERATOR
