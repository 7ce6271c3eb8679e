"""Whole runs, as a user starts them. Each takes minutes."""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import gfcr_jax as gfcr
from gfcr_jax import quickstart
from gfcr_jax.cli import main
from gfcr_jax.cli._config_file import loaded_config

pytestmark = pytest.mark.optimised


def accuracies(history):
    return [row["eval/accuracy"] for row in history if "eval/accuracy" in row]


def run_quickstart(workdir, *flags):
    with loaded_config("quickstart", flags) as config:
        return accuracies(gfcr.train(config, workdir))


# A child's peak starts at its parent's, so a small process stands between pytest and the run.
MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def train(workdir, *arguments):
    """Runs the command in a process of its own. Returns its metrics and its peak memory in GiB."""
    command = [sys.executable, "-m", "gfcr_jax", "train", *arguments, "--workdir", str(workdir)]
    peak = int(subprocess.check_output([sys.executable, "-c", MEASURED, *command])) / 2**20
    return list(map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())), peak


def public_data(name):
    path = Path(os.environ.get("GFCR_TEST_DATA", "")) / name
    if not path.is_file():
        pytest.skip(f"GFCR_TEST_DATA has no {name}")
    return path


@pytest.mark.full
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_quickstart_learns(seed, tmp_path):
    first, *_, last = run_quickstart(tmp_path, f"--config.seed={seed}")
    assert first < 0.3
    assert last > 0.8
    assert gfcr.report(tmp_path).findings == {tmp_path.name: []}


@pytest.mark.full
def test_the_tutorial(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
    config, *others = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    file = tmp_path / "spaced.py"
    file.write_text(
        config.replace(
            "add(spaced_repetition()", "add(spaced_repetition(), retry_failures(), replay_shortest()"
        )
        + "".join(others)
    )
    history, _ = train(tmp_path / "run", str(file))
    assert history[-1]["eval/accuracy"] > history[0]["eval/accuracy"] + 0.3
    assert history[-1]["spaced/resting"] > 0.2
    assert sum(row["prompts/skipped"] for row in history[1:]) > 50
    assert sum(row["retry_failures/groups"] for row in history[1:]) > 0
    assert sum(row["replay_shortest/added"] for row in history[1:]) > 0


@pytest.mark.full
def test_shuffled_rewards_teach_nothing(tmp_path):
    rng = np.random.default_rng(0)

    def shuffled(completions, answer, trainer_state, **columns):
        rewards = quickstart.reward(completions, answer)
        return rng.permutation(rewards).tolist()  # evaluation reports the mean, which this leaves alone

    with loaded_config("quickstart", ["--config.steps=200", "--config.max_idle_steps=0"]) as config:
        config.reward = shuffled
        assert max(accuracies(gfcr.train(config, tmp_path))) < 0.3


def train_on_small_sums(folder, *flags):
    pairs = [(a, b) for a in range(1, 21) for b in range(1, 21)]
    random.Random(0).shuffle(pairs)
    for split, part in {"train": pairs[128:], "eval": pairs[:128]}.items():
        rows = [json.dumps({"prompt": f"What is {a} + {b}?", "answer": str(a + b)}) for a, b in part]
        (folder / f"{split}.jsonl").write_text("\n".join(rows))
    files = [f"--config.data.{split}={folder / split}.jsonl" for split in ("train", "eval")]
    return train(folder / "run", str(Path(__file__).parent / "examples" / "small_sums.py"), *files, *flags)[0]


@pytest.mark.hub
def test_smollm2_takes_a_step_on_which_sampler_and_learner_agree(tmp_path):
    keys = "steps=1", "data.eval=None", "pipeline=grpo", "batch.groups=2", "sampling.max_new_tokens=16"
    (row,) = train_on_small_sums(tmp_path, *(f"--config.{key}" for key in keys))
    assert (row["rollouts/generated"], row["updates"], row["updates/non_finite"]) == (16, 1, 0)
    assert 0 < row["accuracy"] < 1 and row["grad_norm"] > 0
    assert row["sampling/sampling_logp_difference/max"] < 1e-3
    assert (tmp_path / "run" / "checkpoints" / "1").is_dir()


@pytest.mark.full
@pytest.mark.hub
def test_smollm2_gains_twenty_points_on_small_sums(tmp_path):
    history = train_on_small_sums(tmp_path, "--config.steps=8", "--config.eval.every=0")
    first, *_, last = accuracies(history)
    assert last - first >= 0.2


@pytest.mark.full
@pytest.mark.hub
def test_the_math_config_trains_on_gsm8k_within_8_gib(tmp_path):
    history, peak = train(
        tmp_path, "math", f"--config.data.train={public_data('gsm8k_train.jsonl')}", "--config.steps=2"
    )
    assert history[-1]["total/tokens/trained"] > 0
    assert peak < 8


@pytest.mark.full
@pytest.mark.hub
def test_the_code_config_changes_its_adapter_on_mbpp(tmp_path):
    train(
        tmp_path / "run",
        "code",
        f"--config.data.train={public_data('sanitized-mbpp.json')}",
        "--config.steps=3",
    )
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "adapter"), "--adapter-only"]) == 0
    adapter = safetensors.numpy.load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    moved = [tensor.any() for name, tensor in adapter.items() if "lora_B" in name]  # these start at zero
    assert moved == [True] * 32 * 7
