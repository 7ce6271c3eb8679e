"""Two methods that the library does not ship, each written from the manual alone."""

import json
import runpy
from pathlib import Path

import jax.numpy as jnp
import pytest

import gfcr_jax as gfcr
from gfcr_jax.cli import main
from gfcr_jax.testing import ScriptedRun, by_prompt

EXAMPLES = Path(__file__).parent / "examples"
REPLAY, SELECTOR = (runpy.run_path(str(EXAMPLES / f"own_{name}.py")) for name in ("replay", "selector"))


def get_config():
    """Both methods in one chain. `gfcr replay` reads it from this file."""
    config = REPLAY["get_config"]()
    config.pipeline = SELECTOR["get_config"]().pipeline(config).add(REPLAY["contrast"]())
    return config


@pytest.mark.slow
def test_the_replay_method_gives_a_flat_group_the_shortest_rollout_of_the_other_kind():
    def outcomes(pool, step):
        """Both groups are right, right, wrong. Then prompt 0 is all right, and prompt 1 all wrong."""
        return jnp.where(step == 1, jnp.arange(pool.length.shape[1]) < 2, pool.prompt_id[:, None] == 0)

    run = ScriptedRun(REPLAY["contrast"](), outcomes=outcomes, lengths=[[5, 2, 4], [5, 2, 4]])
    _, metrics = run.step()
    assert (metrics["contrast/right"], metrics["contrast/wrong"]) == (0, 0)
    batch, metrics = run.step()
    assert by_prompt(batch, batch.length) == {0: [5, 2, 4, 4], 1: [5, 2, 4, 2]}
    assert by_prompt(batch, batch.advantage) == {0: [0.5, 0.5, 0.5, -1.5], 1: [-0.5, -0.5, -0.5, 1.5]}
    assert (metrics["contrast/right"], metrics["contrast/wrong"]) == (1, 1)


@pytest.mark.slow
def test_the_selector_tries_every_prompt_and_then_keeps_to_the_one_that_varies():
    outcomes = [[1, 1], [0, 0], [1, 0], [1, 1]]
    run = ScriptedRun(SELECTOR["variance_ucb"](), outcomes=outcomes, groups=1)
    chosen = [run.step()[0].prompt_id.item() for _ in range(7)]
    assert sorted(chosen[:4]) == [0, 1, 2, 3] and chosen[4:] == [2, 2, 2]
    assert run.state.transforms["ucb"]["visits"].tolist() == [1, 1, 4, 1]
    assert run.state.transforms["ucb"]["total"].tolist() == [0, 0, 4 * 0.25, 0]


@pytest.mark.full
def test_they_train_resume_and_are_listed(tmp_path, capsys):
    def train(folder, steps):
        config = get_config()
        config.steps = steps
        return [row | {"time": 0, "step_time": 0} for row in gfcr.train(config, tmp_path / folder)]

    unbroken = train("unbroken", 6)
    train("resumed", 3)
    assert train("resumed", 6) == unbroken

    # Each step visits 4 of the 8 prompts, and the metric is read before it does.
    assert [row["ucb/visits"] for row in unbroken] == [0, 0.5, 1, 1.5, 2, 2.5]
    assert sum(row["prompts/skipped"] for row in unbroken) > 0
    added = [row["contrast/right"] + row["contrast/wrong"] for row in unbroken]
    assert added[3] > 0, "the first resumed step must replay from the restored store"
    assert [row["tokens/replayed"] > 0 for row in unbroken] == [count > 0 for count in added]

    capsys.readouterr()
    main(["replay", __file__, "--workdir", str(tmp_path / "resumed")])
    listed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert {(each["store"], each["correct"]) for each in listed} == {("contrast", True), ("contrast", False)}
    assert any(each["reuses"] for each in listed) and all(each["completion"] for each in listed)
