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

pytestmark = [pytest.mark.slow, pytest.mark.optimised]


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


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_quickstart_learns(seed, tmp_path):
    first, *_, last = run_quickstart(tmp_path, f"--config.seed={seed}")
    assert first < 0.3
    assert last > 0.8
    assert gfcr.report(tmp_path).findings == {tmp_path.name: []}


# For each recipe, a metric that only its mechanism moves, and a value that it must pass at some step.
MECHANISMS = {
    "dr_grpo": ("groups/informative", 0),
    "rloo": ("groups/informative", 0),
    "gspo": ("clip_ratio/region_mean", 0),
    "cispo": ("updates", 1),
    "dapo": ("groups/dropped/drop_flat", 0),
    "april": ("tokens/stale_fraction", 0),
    "greso": ("prompts/skipped", 0),
    "vade": ("prompts/skipped", 0),
    "gfcr": ("reuse_groups/groups", 0),
    "vcrl": ("variance_bank/recalled", 0),
    "sec": ("category_bandit/largest_share", 0.35),
    "ar3po": ("reuse_correct/groups", 0),
    "reinforce_ada": ("grow_groups/size", 16),
    "knapsack_rl": ("knapsack/moved", 0),
    "train_long_think_short": ("length_target/closeness", 0.5),
    "adaptthink": ("thinking_advantage/accuracy_thinking", 0.8),
    "shorterbetter": ("shortest_correct/distance", 0),
    "gfpo": ("keep_concise/rejected", 0),
    "seed_grpo": ("answer_agreement/entropy", 0),
    "starpo_s": ("groups/dropped/keep_varied", 23),
    "prm": ("process_advantage/magnitude", 0),
    "decs": ("redundancy_advantage/tokens", 0),
    "repo": ("tokens/replayed", 0),
    "exgrpo": ("tokens/replayed", 0),
    "remix": ("tokens/replayed", 0),
    "treerpo": ("decode/copied_tokens", 0),
    "treerl": ("decode/copied_tokens", 0),
    "star": ("retry_with_hint/groups", 0),
    "segment_replay": ("scaffold/prefix_tokens", 0),
}
SHORTENING = ("shorterbetter", "gfpo")
# These learn and then, on some seeds, fall back to guessing (docs/speed.md), so their best evaluation counts.
RELAPSING = ("gfpo", "star")


def test_every_recipe_is_trained_here():
    assert {*MECHANISMS, "grpo", "Recipe"} == set(gfcr.recipes.__all__)


def run_recipe(workdir, name, edit=lambda config: None):
    """100 steps. Also returns the share of the last worked answers that hesitate, which starts at 0.4."""
    hesitated = {}

    def reward(completions, answer, trainer_state, **columns):
        worked = [text for text in completions if quickstart.THINK in text]
        hesitated.setdefault(trainer_state.global_step, ["wait" in text for text in worked])
        return quickstart.reward(completions, answer)

    every = 10 if name in RELAPSING else 0
    flags = [f"--config.pipeline={name}", "--config.steps=100", f"--config.eval.every={every}"]
    with loaded_config("quickstart", flags) as config:
        config.reward = gfcr.filter.reward(reward, final_answer=quickstart.final_answer)
        edit(config)
        history = gfcr.train(config, workdir)
    return history, np.concatenate([hesitated.get(step, []) for step in range(80, 100)]).mean()


@pytest.mark.parametrize("name", MECHANISMS)
def test_each_recipe_learns_the_quickstart_and_shows_its_mechanism(name, tmp_path, caplog):
    history, hesitation = run_recipe(tmp_path, name)
    first, *later = accuracies(history)
    assert max(later) - first >= (0.3 if name.startswith("tree") else 0.25)
    metric, floor = MECHANISMS[name]
    assert max(row.get(metric, 0) for row in history) > floor
    assert hesitation < 0.1 or name not in SHORTENING  # under grpo it is still 0.33
    assert "has done nothing" not in caplog.text


def test_decs_shortens_the_reasoning_once_it_admits_easy_groups(tmp_path):
    def admit_easy_groups(config):
        recipe = gfcr.recipes.decs(config)
        paced = gfcr.filter.pace_easy_groups(start=0.5)
        parts = [paced if part.name == paced.name else part for part in recipe.chain.parts]
        config.pipeline = gfcr.Recipe(gfcr.chain(*parts), recipe.objective)

    assert run_recipe(tmp_path, "decs", admit_easy_groups)[1] < 0.05


def test_the_tutorial(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
    config, second = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    file = tmp_path / "spaced.py"
    file.write_text(
        config.replace("add(spaced_repetition()", "add(spaced_repetition(), retry_failures()") + second
    )
    history, _ = train(tmp_path / "run", str(file))
    assert history[-1]["eval/accuracy"] > history[0]["eval/accuracy"] + 0.3
    assert history[-1]["spaced/resting"] > 0.2
    assert sum(row["prompts/skipped"] for row in history[1:]) > 50
    assert sum(row["retry_failures/groups"] for row in history[1:]) > 0


def test_shuffled_rewards_teach_nothing(tmp_path):
    rng = np.random.default_rng(0)

    def shuffled(completions, answer, trainer_state, **columns):
        rewards = quickstart.reward(completions, answer)
        return rng.permutation(rewards).tolist()  # evaluation reports the mean, which this leaves alone

    with loaded_config("quickstart", ["--config.steps=200", "--config.max_idle_steps=0"]) as config:
        config.reward = shuffled
        assert max(accuracies(gfcr.train(config, tmp_path))) < 0.3


@pytest.mark.hub
def test_smollm2_gains_twenty_points_on_small_sums(tmp_path):
    pairs = [(a, b) for a in range(1, 21) for b in range(1, 21)]
    random.Random(0).shuffle(pairs)
    for split, part in {"train": pairs[128:], "eval": pairs[:128]}.items():
        rows = [json.dumps({"prompt": f"What is {a} + {b}?", "answer": str(a + b)}) for a, b in part]
        (tmp_path / f"{split}.jsonl").write_text("\n".join(rows))
    flags = [f"--config.data.{split}={tmp_path / split}.jsonl" for split in ("train", "eval")]
    flags += ["--config.steps=8", "--config.eval.every=0"]
    history, _ = train(tmp_path / "run", str(Path(__file__).parent / "examples" / "small_sums.py"), *flags)
    first, *_, last = accuracies(history)
    assert last - first >= 0.2


@pytest.mark.hub
def test_the_math_config_trains_on_gsm8k_within_8_gib(tmp_path):
    history, peak = train(
        tmp_path, "math", f"--config.data.train={public_data('gsm8k_train.jsonl')}", "--config.steps=2"
    )
    assert history[-1]["total/tokens/trained"] > 0
    assert peak < 8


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
