"""No start of a run destroys a line that an earlier one logged."""

import json

import pytest

from gfcr_jax import UserError
from gfcr_jax.checkpoint._run_folder import Identity, RunFolder
from tests.checkpoint.support import lines

IDENTITY = Identity(model="m", model_fingerprint="", model_traits={}, data_fingerprint="", lora=None, seed=0)


def start(path, number, steps):
    """What a run that never saves does to its folder."""
    folder = RunFolder(path)
    with folder.held():
        folder.begin(IDENTITY)
        folder.set_logs_aside()
        folder.write_config({"seed": number, "chain": [], "changes": []})
        for log in (folder.metrics, folder.rollouts):
            log.cut(-1)
            log.add({"step": step, "start": number} for step in steps)
            log.sync()


@pytest.mark.parametrize("steps", [[0], [0, 1, 2]])
def test_each_start_without_a_checkpoint_keeps_its_logs_and_its_config(tmp_path, storage, steps, caplog):
    for number in range(4):
        start(tmp_path, number, steps)
    for number, mark in enumerate((".old", ".old.2", ".old.3", "")):
        for name in ("metrics", "rollouts"):
            assert lines(tmp_path / f"{name}{mark}.jsonl") == [
                {"step": step, "start": number} for step in steps
            ]
        assert json.loads((tmp_path / f"config{mark}.json").read_text())["seed"] == number
    assert caplog.text.count(f"{steps[-1]} logged step(s) but no checkpoint") == 3


def test_a_start_that_logged_nothing_leaves_nothing(tmp_path, storage):
    start(tmp_path, 0, [])
    start(tmp_path, 1, [])
    assert not list(tmp_path.glob("*old*"))


def test_steps_that_are_taken_again_keep_their_first_lines(tmp_path, storage):
    start(tmp_path, 0, [1, 2, 3])
    log = RunFolder(tmp_path).metrics
    for checkpoint in (2, 2, 1):
        log.keep_later_lines(checkpoint)
        log.cut(checkpoint)
    assert [line["step"] for line in lines(tmp_path / "metrics.discarded.jsonl")] == [3, 2]


def test_a_config_json_of_the_users_is_never_overwritten(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(UserError, match=r"would overwrite: config\.json"):
        start(tmp_path, 0, [])
    (tmp_path / "run.json").write_text("{}")
    start(tmp_path, 0, [])
    assert (tmp_path / "config.old.json").read_text() == '{"model_type": "llama"}'
