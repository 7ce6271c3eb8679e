"""Trains the quickstart, kills it between two checkpoints, and resumes it."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = Path(__file__).parents[2] / "configs" / "quickstart.py"
_COMPARED = "tokens/generated", "loss", "grad_norm"


def killed_run(steps: int) -> dict:
    """The resumed run takes some steps a second time, which shows whether they repeat exactly."""
    with tempfile.TemporaryDirectory() as workdir:
        command = [sys.executable, "-m", "gfcr_jax", "train", CONFIG, "--workdir", workdir]
        command += [f"--config.steps={steps}", f"--config.checkpoint.every={steps // 2}"]
        start, checkpoint = time.perf_counter(), Path(workdir, "checkpoints", str(steps // 2))
        with subprocess.Popen(command) as run:
            while not (checkpoint.exists() and max(_logged(workdir)) >= steps * 5 // 8):
                if run.poll() is not None:
                    raise RuntimeError("The run ended before it could be killed.")
                time.sleep(0.01)
            run.kill()
        before = _logged(workdir)
        subprocess.run(command, check=True)
        after = _logged(workdir)
    again = [step for step in before if before[step].get("time") != after[step].get("time")]
    accuracies = [row["eval/accuracy"] for row in after.values() if "eval/accuracy" in row]
    return {
        "seconds": time.perf_counter() - start,
        "step_seconds": sorted(row.get("step_time", 0) for row in after.values())[len(after) // 2],
        "accuracy": [accuracies[0], accuracies[-1]],
        "killed_at": max(before),
        "resumed_at": min(again, default=None),
        "steps_taken_again": len(again),
        "of_those_identical": sum(all(before[n].get(k) == after[n].get(k) for k in _COMPARED) for n in again),
    }


def _logged(workdir: str) -> dict[int, dict]:
    file = Path(workdir, "metrics.jsonl")
    whole_lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return {row["step"]: row for row in map(json.loads, whole_lines)}
