"""Checks that a long quickstart run keeps its memory and step time flat, and compiles nothing after step 1.

python benchmarks/long_run.py [--steps 5000] [--config.KEY=VALUE ...]

Prints a line for each tenth of the run. The time of a step follows the tokens that it samples and trains,
which change as the model learns, so the table also gives the time between steps and for each decode pass.
Memory is read from /proc, so it needs Linux.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import jax
import numpy as np

import gfcr_jax as gfcr
from gfcr_jax import quickstart
from gfcr_jax.cli import loaded_config


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    args, overrides = parser.parse_known_args()
    if args.steps < 21:
        parser.error("--steps must be at least 21")
    memory, compiled, step = np.full(args.steps + 1, np.nan), [], 0

    def reward(completions, answer, trainer_state, **columns):
        nonlocal step
        step = trainer_state.global_step
        memory[step] = resident_mib()
        return quickstart.reward(completions, answer)

    def note_compilation(event, seconds, **details):
        if event.endswith("backend_compile_duration") and step:
            compiled.append(f"{details.get('fun_name')} after step {step}")

    jax.monitoring.register_event_duration_secs_listener(note_compilation)
    with loaded_config("quickstart", overrides) as config, tempfile.TemporaryDirectory() as workdir:
        config.steps, config.reward = args.steps, reward
        rows = gfcr.train(config, workdir)

    print("| Steps | Resident MiB | Step, ms | Between steps, ms | Step ms a decode pass | Tokens trained |")
    print("|---|---|---|---|---|---|")
    for steps in np.array_split(np.arange(2, args.steps + 1), 10):
        part = [rows[each] for each in steps]
        gaps = [rows[each]["time"] - rows[each - 1]["time"] - rows[each]["step_time"] for each in steps]
        figures = (
            f"{steps[0]}-{steps[-1]}",
            f"{np.nanmedian(memory[steps]):.0f}",
            f"{1000 * statistics.median(row['step_time'] for row in part):.1f}",
            f"{1000 * statistics.median(gaps):.1f}",
            f"{1000 * statistics.median(row['step_time'] / max(row['decode/steps'], 1) for row in part):.2f}",
            f"{statistics.fmean(row['tokens/trained'] for row in part):.0f}",
        )
        print("|", " | ".join(figures), "|")
    print("Compiled after the first evaluation and step:", ", ".join(compiled) or "nothing")


if __name__ == "__main__":
    main()
