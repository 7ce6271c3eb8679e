"""What a launcher is asked to run, whatever the target."""

import argparse
import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from gfcr_jax.cluster._hardware import Hardware
from gfcr_jax.errors import require

SAVE_SECONDS = 300  # how long the trainer gets by default, after SIGTERM, to finish its step and save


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
    inputs: Sequence[Path] = ()  # local models, data and modules, written as the loaded config writes them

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
        """The user's variables, and those that hold each process to the hardware."""
        platform, devices, _ = self.hardware
        return {**self.env, "GFCR_PLATFORM": platform} | ({"GFCR_DEVICES": str(devices)} if devices else {})

    def needed(self, value: str | None, placeholder: str, advice: str) -> str:
        """A value that has no default. A dry run goes on with a placeholder."""
        require(value or self.dry_run, advice)
        return value or placeholder

    def workdir_seen_from_here(self) -> str:
        """For targets that share this machine's file system."""
        workdir = self.workdir or f"runs/{self.name}{pipeline_suffix(self.overrides)}"
        return workdir if "://" in workdir else str(Path(workdir).expanduser().absolute())

    def workdir_in_cloud(self) -> str:
        return self.needed(
            self.workdir,
            f"gs://<BUCKET>/{self.name}",
            "Give --workdir gs://BUCKET/FOLDER. All hosts write there, and it must outlast them.",
        )


def job_name(given: str | None, config: str) -> str:
    """Clouds take only DNS labels, and append to them."""
    if given is None:
        return re.sub("[^a-z0-9]+", "-", f"gfcr-{Path(config).stem.lower()}")[:32].rstrip("-")
    require(
        re.fullmatch("[a-z]([a-z0-9-]{0,30}[a-z0-9])?", given),
        f"--name is {given!r}, but must be up to 32 lower-case letters, digits and inner hyphens, "
        "starting with a letter.",
    )
    return given


def pipeline_suffix(flags: Sequence[str]) -> str:
    """What gives a pipeline that is chosen by flag a default folder of its own, such as "-april"."""
    words = [word for flag in flags for word in flag.split("=", 1)]
    chosen = [value for key, value in itertools.pairwise(words) if key == "--config.pipeline"]
    return "".join(f"-{re.sub('[^a-z0-9]+', '_', name.lower()).strip('_')}" for name in chosen[-1:])


def variables(assignments: Sequence[str]) -> dict[str, str]:
    for assignment in assignments:
        require(
            re.match("[A-Za-z_][A-Za-z0-9_]*=", assignment),
            f"--env takes NAME=VALUE, and {assignment.partition('=')[0]!r} is not a name followed by `=`.",
        )
    return dict(assignment.split("=", 1) for assignment in assignments)


def positive(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)
