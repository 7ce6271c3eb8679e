"""The hardware that a launch asks for."""

from typing import TYPE_CHECKING, NamedTuple

from gfcr_jax.errors import require

if TYPE_CHECKING:
    from ml_collections import ConfigDict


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
