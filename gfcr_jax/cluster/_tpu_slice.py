"""Turns a slice written as `v5e:4x4` into the names that gcloud and GKE use for it."""

import dataclasses
import math
import re
from typing import NamedTuple

from gfcr_jax.errors import UserError

DEFAULT_SLICE = "v5e:2x2"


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
