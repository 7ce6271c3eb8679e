"""A stored run goes on as it was, though the library's methods have changed since."""

import json
import shutil

import pytest

import gfcr_jax as gfcr
from gfcr_jax import control, filter, generate, objectives, replay
from gfcr_jax.checkpoint import RunFolder
from gfcr_jax.training import Job
from gfcr_jax.training._config_record import ConfigRecord
from gfcr_jax.training._former_mix import mix_as_saved
from tests.checkpoint.make_fixture import FIXTURES
from tests.support import small_config


@pytest.mark.full
def test_a_run_of_the_former_mix_resumes_with_its_own_parts(tmp_path, caplog):
    config = small_config(steps=2)
    former = gfcr.chain(
        control.initial_size(4),
        replay.reuse_groups(until_step=100),
        generate.april(),
        filter.reward(config.reward),
        control.grow_groups(4, 8),
        filter.group_advantage(),
    )
    config.pipeline = gfcr.Recipe(former, objectives.remix(), minibatches=2)
    gfcr.train(config, tmp_path)
    record = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").unlink()  # as in a run of 0.1.0

    config.pipeline, config.steps = "gfcr", 3
    last = gfcr.train(config, tmp_path)[-1]
    resumed = json.loads((tmp_path / "config.json").read_text())
    assert (resumed["chain"], resumed["recipe"]) == (record["chain"], record["recipe"])
    assert resumed["pipeline"] == config.pipeline == "gfcr"
    assert last["reuse_groups/groups"] > 0 and "Discarding" not in caplog.text
    assert {entry["store"] for entry in gfcr.stored_rollouts(config, tmp_path)} == {"reuse_groups"}


@pytest.mark.parametrize(
    ("given", "objective", "changed"),
    [
        ({}, objectives.grpo(), []),
        ({"round_size": 1}, objectives.grpo(), ["chain"]),
        ({}, objectives.cispo(), ["recipe"]),
        ({}, objectives.cispo(floor=0), []),
    ],
)
def test_an_argument_that_is_newer_than_a_run_is_a_change_only_if_it_acts(given, objective, changed):
    def pipeline(config):
        rollouts = gfcr.chain(generate.april(**given), filter.reward(config.reward), filter.group_advantage())
        return gfcr.Recipe(rollouts, objective)

    config = small_config(pipeline=pipeline)
    now = ConfigRecord.of(Job(config))
    stored = json.loads(json.dumps(now.record()))
    del stored["chain"][0]["arguments"]["round_size"]
    stored["recipe"]["objective"]["arguments"].pop("floor", None)
    assert [change["key"] for change in now.after(stored, 2, config).changes] == changed


def test_the_processes_are_connected_before_a_stored_mix_is_looked_at(tmp_path, monkeypatch):
    def initialize(platform, devices):
        raise ConnectionError

    monkeypatch.setattr(gfcr.cluster, "initialize", initialize)
    run = shutil.copytree(FIXTURES / "format_1" / "run", tmp_path / "run")
    with pytest.raises(ConnectionError):
        mix_as_saved(small_config(pipeline="gfcr"), RunFolder(run))
