"""The job that every trainer is given, and the clock that times them all alike. Standard library only."""

import dataclasses
import json
import re
import resource
import sys
import time
from pathlib import Path


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """Synchronous GRPO in float32: temperature 1, no KL, one clipped Adam update a step."""

    model: str  # a folder
    prompts: list[str]  # with the chat template applied
    answers: list[str]
    steps: int
    groups: int
    group_size: int
    max_prompt_tokens: int
    max_new_tokens: int
    skip_zero_advantage: bool = True
    learning_rate: float = 1e-6
    max_grad_norm: float = 1.0

    @classmethod
    def from_command_line(cls) -> "Job":
        return cls(**json.loads(Path(sys.argv[1]).read_text()))


class Clock:
    """A step decodes until its reward is asked for, and updates from then until it ends."""

    def __init__(self, device_peak=lambda: None):
        self.steps: list[dict] = []
        self.device_peak = device_peak

    def reward(self, prompts, completions, answer, tokens: int) -> list[float]:
        """1 for each completion whose last number is its answer."""
        decoded = time.time()
        numbers = (re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", "")) for text in completions)
        rewards = [float(found[-1:] == [str(gold)]) for found, gold in zip(numbers, answer, strict=True)]
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        self.steps.append(
            {
                "prompts": list(dict.fromkeys(map(str, prompts))),
                "tokens": int(tokens),
                "reward": sum(rewards) / len(rewards),
                # Read here, so that it covers the earlier updates and no trainer's last checkpoint.
                "peak_bytes": self.device_peak() or resident,
                "decoded": decoded,
                "scored": time.time(),
            }
        )
        return rewards

    def end_step(self) -> None:
        self.steps[-1]["ended"] = time.time()

    def save(self, versions: str) -> None:
        Path(sys.argv[2]).write_text(json.dumps({"versions": versions, "steps": self.steps}))
