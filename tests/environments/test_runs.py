"""Whole runs with tools and environments."""

import re
import shutil
from pathlib import Path

import pytest

import gfcr_jax as gfcr
from gfcr_jax.cli._config_file import loaded_config
from gfcr_jax.environments import Reply
from gfcr_jax.quickstart import tools as task

GAP = "sampling/sampling_logp_difference/max"


def run_tools(workdir, *flags):
    with loaded_config("tools", flags) as config:
        history = gfcr.train(config, workdir)
        assert history[-1]["step"] == config.steps
    assert max(row.get(GAP, 0) for row in history) < 1e-4
    return history


@pytest.mark.full
@pytest.mark.optimised
def test_the_model_learns_to_use_the_calculator(tmp_path):
    first, *steps, last = run_tools(tmp_path)
    assert sum(GAP in row and row["interact/observations"] > 0 for row in steps) > 20
    assert first["eval/accuracy"] < 0.1 and last["eval/accuracy"] > 0.9


@pytest.mark.full
@pytest.mark.optimised
def test_without_the_calculator_it_learns_nothing(tmp_path):
    history = run_tools(tmp_path, "--config.environment=None")
    assert max(row.get("eval/accuracy", 0) for row in history) < 0.05


@pytest.mark.full
@pytest.mark.optimised
def test_the_examples_in_the_docs_run_and_learn(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "tools.md").read_text()
    monkeypatch.chdir(tmp_path)
    namespace = {}
    first, second = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for example in (first, second):
        exec(example, namespace)
        assert namespace["history"][-1]["reward"] > namespace["history"][0]["reward"] + 0.3


@pytest.mark.full
def test_episodes_pause_between_steps_and_a_resumed_run_is_the_same(tmp_path):
    made, closed = [], []

    class Tally:
        """What it says, pays and when it ends all depend on every action so far."""

        def reset(self, row):
            made.append(self)
            self.total, self.turns = int(row["answer"]), 0

        def step(self, action):
            self.total, self.turns = (7 * self.total + sum(action.encode())) % 1009, self.turns + 1
            return Reply(f"{self.total}*111", reward=self.total % 2, done=self.total % 3 == 0)

        def close(self):
            closed.append(self)

    def train(workdir):
        config = gfcr.default_config()
        config.model, config.data.train = str(task.MODEL), task.problems("train")[:32]
        config.environment, config.reward, config.pipeline = Tally, "environment", "april"
        config.steps, config.checkpoint.every = 4, 2
        config.batch.groups = config.batch.group_size = 2
        config.sampling.max_prompt_tokens, config.sampling.max_new_tokens = 16, 96
        config.optimizer.learning_rate = 1e-4
        history = gfcr.train(config, workdir)
        return [{name: value for name, value in row.items() if "time" not in name} for row in history]

    unbroken = train(tmp_path / "unbroken")
    assert max(row["tokens/stale_fraction"] for row in unbroken) > 0
    assert max(environment.turns for environment in made) > 2
    broken = shutil.copytree(tmp_path / "unbroken", tmp_path / "broken")
    shutil.rmtree(broken / "checkpoints" / "4")
    assert train(broken) == unbroken
    assert sorted(map(id, closed)) == sorted(map(id, made))
