"""The hardware that a launch asks for, and the names that gcloud and GKE use for TPU slices."""

import dataclasses
import math
import re
from typing import TYPE_CHECKING, NamedTuple

from gfcr_jax.errors import UserError, require

if TYPE_CHECKING:
    from ml_collections import ConfigDict

DEFAULT_SLICE = "v5e:2x2"


class Hardware(NamedTuple):
    """A count is None if it is unknown until the job starts, as on an existing TPU."""

    platform: str
    devices: int | None
    processes: int | None

    def check(self, config: "ConfigDict") -> None:
        """Raises `UserError` if the config asks for other hardware."""
        require(
            config.platform in ("auto", self.platform),
            f"config.platform is {config.platform}, but the hardware asked for is {self.platform}. "
            f"Ask for other hardware, or pass --config.platform={self.platform}.",
        )
        require(
            self.devices is None or config.devices in (None, self.devices),
            f"config.devices is {config.devices}, but the hardware asked for has {self.devices}. "
            f"Ask for {config.devices} devices, or pass --config.devices={self.devices}.",
        )
        require(
            config.sampling.scheduler != "driver" or self.processes in (None, 1),
            f"sampling.scheduler='driver' runs in one process, and this job has {self.processes}. "
            "Use sampling.scheduler='in_step', or one process on one host.",
        )


class _Generation(NamedTuple):
    axes: int
    gcloud_prefix: str
    gcloud_units_per_chip: int  # v4 and v5p are sold by the core
    runtime_version: str
    gke_label: str
    single_host_chips: int


_GENERATIONS = {
    "v4": _Generation(3, "v4", 2, "tpu-ubuntu2204-base", "tpu-v4-podslice", 4),
    "v5e": _Generation(2, "v5litepod", 1, "v2-alpha-tpuv5-lite", "tpu-v5-lite-podslice", 8),
    "v5p": _Generation(3, "v5p", 2, "v2-alpha-tpuv5", "tpu-v5p-slice", 4),
    "v6e": _Generation(2, "v6e", 1, "v2-alpha-tpuv6e", "tpu-v6e-slice", 8),
}


@dataclasses.dataclass(frozen=True)
class TpuSlice:
    """A TPU generation and topology, written as `v5e:4x4`."""

    generation: _Generation
    topology: str

    @classmethod
    def parse(cls, text: str) -> "TpuSlice":
        name, _, topology = text.partition(":")
        generation = _GENERATIONS.get(name)
        if generation and re.fullmatch("x".join(["[1-9][0-9]*"] * generation.axes), topology):
            tpu = cls(generation, topology)
            if tpu.chips % 4 == 0 or topology == "1x1":
                return tpu
        raise UserError(
            f"--tpu is {text!r}, but must be a generation and one of its topologies, "
            "such as v5e:4x4, v6e:2x4, v4:2x2x2 or v5p:4x4x4."
        )

    @property
    def chips(self) -> int:
        return math.prod(map(int, self.topology.split("x")))

    @property
    def hosts(self) -> int:
        return 1 if self.chips <= self.generation.single_host_chips else self.chips // 4

    @property
    def accelerator_type(self) -> str:
        return f"{self.generation.gcloud_prefix}-{self.chips * self.generation.gcloud_units_per_chip}"
