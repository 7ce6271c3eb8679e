"""What a launcher is asked to run, whatever the target."""

import argparse
import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from gfcr_jax.cluster._hardware import Hardware
from gfcr_jax.errors import require


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch:
    name: str
    target: str
    hardware: Hardware
    config: Path | str  # a user's file, or the name of a shipped config
    overrides: Sequence[str]
    workdir: str | None
    env: Mapping[str, str]
    max_restarts: int
    save_seconds: int
    dry_run: bool
    inputs: Sequence[Path] = ()  # local models, data and modules, by the paths that the config uses
    # The config's rewards and tools that run the model's programs, and whether each insists on isolation.
    sandboxed: Mapping[str, bool] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        require(
            re.match(r"gs://[^/]|(?![A-Za-z][\w+]*:/)", self.workdir or ""),
            f"--workdir is {self.workdir!r}, but must be a folder or gs://BUCKET/FOLDER. "
            "To use other storage, mount it on every host and give its path.",
        )

    def train_arguments(self, workdir: str, config: str | None = None) -> list[str]:
        # A folder that the user did not choose may hold some other experiment.
        guard = [] if self.workdir else ["--same-config"]
        return ["train", config or str(self.config), *guard, "--workdir", workdir, *self.overrides]

    def environment(self) -> dict[str, str]:
        """The user's variables, and those with which each process checks that it got the right hardware."""
        platform, devices, _ = self.hardware
        return {**self.env, "GFCR_PLATFORM": platform} | ({"GFCR_DEVICES": str(devices)} if devices else {})

    def needed(self, value: str | None, placeholder: str, advice: str) -> str:
        """The value of a required flag. If it is missing, a dry run uses the placeholder."""
        require(value or self.dry_run, advice)
        return value or placeholder

    def workdir_seen_from_here(self) -> str:
        """The absolute workdir, for targets that share this machine's file system."""
        workdir = self.workdir or f"runs/{self.name}{pipeline_suffix(self.overrides)}"
        return workdir if "://" in workdir else str(Path(workdir).expanduser().absolute())

    def workdir_in_cloud(self) -> str:
        return self.needed(
            self.workdir,
            f"gs://<BUCKET>/{self.name}",
            "Give --workdir gs://BUCKET/FOLDER. All hosts write there, and it must outlast them.",
        )


def pipeline_suffix(flags: Sequence[str]) -> str:
    """The suffix of the default workdir: "-april" for `--config.pipeline=april`, or "" with no such flag."""
    words = [word for flag in flags for word in flag.split("=", 1)]
    chosen = [value for key, value in itertools.pairwise(words) if key == "--config.pipeline"]
    return "".join(f"-{re.sub('[^a-z0-9]+', '_', name.lower()).strip('_')}" for name in chosen[-1:])


def positive(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)
